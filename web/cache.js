import { api } from "../../scripts/api.js";
import { button, element, Part } from "./dom.js";
import { size } from "./format.js";
import { post } from "./server.js";
import { settingRow } from "./settings.js";

function unloadAllModels() {
  const body = JSON.stringify({ unload_models: true, free_memory: true });
  return api.fetchApi("/free", { method: "POST", headers: { "Content-Type": "application/json" }, body });
}

function row({ label, nbytes, last_used, in_use }) {
  const used = last_used ? `last used ${new Date(last_used * 1000).toLocaleDateString()}` : "";
  return element(
    "li",
    {},
    element("span", { class: "spillway-name" }, label),
    element("span", { class: "spillway-muted" }, [size(nbytes), in_use ? "in use" : used].filter(Boolean).join(", ")),
  );
}

/** The packed and quantized models on disk. Once shown, the list follows the cache. */
export class CacheSection {
  #summary = new Part("spillway-summary", (text) => [text]);
  #list = new Part("spillway-files", (files) => [element("ul", {}, ...files.map(row))]);
  #unload = button("Unload all models", "Have ComfyUI drop its models and its nodes' results.", unloadAllModels);
  #isShown = false;
  #wasCleared = false;

  /** `call` posts to a route, and gives nothing if that fails. */
  constructor(call) {
    const ask = async (route) => {
      const files = (await call(route))?.files;
      if (!files) return;
      [this.#isShown, this.#wasCleared] = [true, route === "cache/clear"];
      this.#show(files);
    };
    const actions = element(
      "div",
      { class: "spillway-buttons" },
      button("Show cache", "List the packed and quantized models on disk.", () => ask("cache/list")),
      button("Clear cache", "Delete them, but for those in use. Each is made again when it is next loaded.", () =>
        ask("cache/clear"),
      ),
      this.#unload,
    );
    this.#unload.hidden = true;
    this.#summary.root.setAttribute("role", "status");
    const parts = [...["cache_folder", "cache_limit"].map(settingRow), actions, this.#summary.root, this.#list.root];
    this.root = element("section", { class: "spillway-cache" }, element("h3", {}, "Cache"), ...parts);
  }

  refresh() {
    if (this.#isShown) post("cache/list").then(({ files }) => this.#show(files), console.warn);
  }

  #show(files) {
    const total = size(files.reduce((sum, file) => sum + file.nbytes, 0));
    const areKept = this.#wasCleared && files.length > 0 && files.every((file) => file.in_use);
    const summary = areKept
      ? `${total} is in use, and stays. To clear that too, unload all models first.`
      : `Packed and quantized models take ${total}.`;
    this.#unload.hidden = !areKept;
    this.#summary.show(files.length ? summary : "The cache is empty.");
    this.#list.show(files);
  }
}
