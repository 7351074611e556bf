// The pack's settings. The server keeps them, so that they hold for every page and for batches.
import { element } from "./dom.js";
import { post } from "./server.js";

export const SETTINGS = {
  all_models: {
    label: "Use Spillway for all models",
    hint: "From the next job on, with no change to your workflow or its picture.",
  },
  cache_folder: { label: "Cache folder", hint: "For packed and quantized models, and weights that do not fit in RAM." },
  cache_limit: { label: "Cache limit", hint: "Such as 100 GB, or 20% of the disk." },
};

const DEFAULT_LIMIT = "64 GB";
const changes = new EventTarget();

function announce(shown) {
  changes.dispatchEvent(new CustomEvent("shown", { detail: shown }));
}

export function refreshSettings() {
  post("settings/list").then(announce, console.warn);
}

/** Rejects with the server's own words. */
export async function changeSetting(name, value) {
  announce(await post("settings/change", { name, value }));
}

/** Calls `show` with what the server has, each time that is learnt. */
export function followSettings(show) {
  changes.addEventListener("shown", (event) => show(event.detail));
}

/** The field of one setting, with a line beneath it for a refusal. */
export function settingControl(name) {
  const isSwitch = name === "all_models";
  const property = isSwitch ? "checked" : "value";
  const attributes = isSwitch ? { type: "checkbox", role: "switch" } : { type: "text", spellcheck: "false" };
  const input = element("input", { ...attributes, "aria-label": SETTINGS[name].label });
  const note = element("p", { class: "spillway-note", role: "status" });
  let isEdited = false; // Text that is being typed, or was refused, stays until it is mended.
  input.disabled = true;
  followSettings(({ values, variables, cache_folder_in_use }) => {
    if (isEdited) return;
    input[property] = values[name];
    input.placeholder = name === "cache_folder" ? cache_folder_in_use : DEFAULT_LIMIT;
    input.title = name === "cache_folder" ? cache_folder_in_use : ""; // A long path is cut off.
    input.disabled = name in variables;
    note.textContent = input.disabled ? `Set by ${variables[name]}.` : "";
  });
  input.addEventListener("input", () => (isEdited = !isSwitch));
  input.addEventListener("change", async () => {
    try {
      const shown = await post("settings/change", { name, value: input[property] });
      isEdited = false;
      input.removeAttribute("aria-invalid");
      announce(shown);
    } catch (error) {
      if (isSwitch) input.checked = !input.checked;
      input.setAttribute("aria-invalid", "true");
      note.textContent = error.message;
    }
  });
  return { input, note };
}

/** One setting, for the panel. */
export function settingRow(name) {
  const { label, hint } = SETTINGS[name];
  const { input, note } = settingControl(name);
  const field = element("label", {}, element("span", {}, label), input);
  return element("div", { class: "spillway-setting" }, field, element("p", { class: "spillway-muted" }, hint), note);
}

/** The same fields in ComfyUI's own dialog. That stores nothing for a setting which draws itself. */
export function dialogSettings() {
  return Object.entries(SETTINGS).map(([name, { label, hint }], index) => {
    const { input, note } = settingControl(name);
    const box = element("div", { class: "spillway-setting" }, input, note);
    const draw = () => {
      refreshSettings();
      return box;
    };
    const place = { category: ["Spillway", "Spillway", name], sortOrder: -index };
    return { id: `Spillway.${name}`, name: label, tooltip: hint, type: draw, defaultValue: null, ...place };
  });
}
