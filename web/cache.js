import { button, element } from "./dom.js";
import { size } from "./format.js";
import { settingRow } from "./settings.js";

function row({ label, nbytes, last_used, in_use }) {
  const used = last_used ? `last used ${new Date(last_used * 1000).toLocaleDateString()}` : "";
  return element(
    "li",
    {},
    element("span", { class: "spillway-name" }, label),
    element("span", { class: "spillway-muted" }, [size(nbytes), in_use ? "in use" : used].filter(Boolean).join(", ")),
  );
}

/** The packed and quantized models on disk. `call` posts to a route, and gives nothing if that fails. */
export function cacheSection(call) {
  const [summary, list] = [element("p", { role: "status" }), element("ul")];
  const show = async (route, wording) => {
    const files = (await call(route))?.files;
    if (!files) return;
    const total = size(files.reduce((sum, file) => sum + file.nbytes, 0));
    summary.textContent = files.length ? wording(total) : "The cache is empty.";
    list.replaceChildren(...files.map(row));
  };
  const actions = element(
    "div",
    { class: "spillway-buttons" },
    button("Show cache", "List the packed and quantized models on disk.", () =>
      show("cache/list", (total) => `Packed and quantized models take ${total}.`),
    ),
    button("Clear cache", "Delete them, but for those in use. Each is made again when it is next loaded.", () =>
      show("cache/clear", (total) => `${total} is in use, and stays. To clear that too, free ComfyUI's node cache.`),
    ),
  );
  const settings = ["cache_folder", "cache_limit"].map(settingRow);
  return element("section", { class: "spillway-cache" }, element("h3", {}, "Cache"), ...settings, actions, summary, list);
}
