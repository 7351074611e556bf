import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { poolBar } from "./bars.js";
import { CacheSection } from "./cache.js";
import { doctorSection } from "./doctor.js";
import { element, Part } from "./dom.js";
import { JobCard } from "./job_card.js";
import { ModelCard } from "./model_card.js";
import { refreshOutcomes } from "./outcomes.js";
import { post } from "./server.js";
import { followSettings, refreshSettings, settingRow } from "./settings.js";
import { onChangeOfWorkflow } from "./workflows.js";

const SERVER_IS_GONE = "The server is gone. The panel comes back when it does.";
const CHOOSE = "Turn on the switch above, or choose a model: put Set VRAM Budget after its loader.";

function emptyState() {
  const choose = element("li", {}, CHOOSE);
  followSettings(({ values }) => (choose.hidden = values.all_models));
  return element(
    "section",
    { class: "spillway-card spillway-empty" },
    element("h3", {}, "No model runs on Spillway yet"),
    element("ol", {}, choose, element("li", {}, "Run a workflow with this tab open.")),
    element("p", {}, "Templates has examples, under Extensions."),
  );
}

/** The models that the setting for all models did not take. */
function leftToComfyUI(models) {
  const row = ({ name, reason }) =>
    element(
      "li",
      {},
      element("span", { class: "spillway-name" }, name),
      element("span", { class: "spillway-muted spillway-name" }, reason),
    );
  return models.length ? [element("h3", {}, "Left to ComfyUI"), element("ul", {}, ...models.map(row))] : [];
}

/** The sidebar tab. The server sends updates only while it can be seen. */
export class Panel {
  #pools = new Part("spillway-pools", ({ pools, models }) =>
    pools.map((pool) => element("section", { class: "spillway-pool" }, ...poolBar({ pool, models }))),
  );
  #empty = emptyState();
  #models = element("div", { class: "spillway-models" });
  #left = new Part("spillway-left", leftToComfyUI);
  #problems = new Part("spillway-problems", (lines) => lines.map((line) => element("p", { role: "alert" }, line)));
  #gone = element("p", { class: "spillway-problems", role: "alert", hidden: "" }, SERVER_IS_GONE);
  #job = new JobCard();
  #cache = new CacheSection((route) => this.#call(route));
  #live = element("div", { class: "spillway-live" });
  #cards = new Map();
  #isOnScreen = false;
  #wasWatching = false;
  #requests = Promise.resolve();

  constructor() {
    this.#empty.hidden = true;
    const title = element("h2", {}, "Spillway");
    this.#live.append(this.#problems.root, settingRow("all_models"), this.#job.root, this.#pools.root, this.#empty);
    this.#live.append(this.#models, this.#left.root, this.#cache.root, doctorSection());
    this.root = element("div", { class: "spillway-panel" }, title, this.#gone, this.#live);
    api.addEventListener("reconnecting", () => this.#showServer(false));
    api.addEventListener("reconnected", () => this.#showServer(true));
    followSettings(({ problems }) => this.#problems.show(problems));
    api.addEventListener("spillway.snapshot", (event) => this.#show(event.detail));
    // The first message on a new socket, and so also after the server has restarted.
    api.addEventListener("feature_flags", () => this.#watch());
    document.addEventListener("visibilitychange", () => this.#watch());
    onChangeOfWorkflow(() => this.#watch()); // The last job's workflow may have a new name.
    // The frontend does not call `destroy` when one custom tab gives way to another.
    new IntersectionObserver((entries) => {
      this.#isOnScreen = entries.at(-1).isIntersecting;
      this.#watch();
    }).observe(this.root);
  }

  showIn(container) {
    if (this.root.parentNode !== container) container.replaceChildren(this.root);
  }

  #showServer(isThere) {
    this.#gone.hidden = isThere;
    this.#live.hidden = !isThere;
  }

  #watch() {
    // One after another, so that closing and opening in quick succession cannot end as closed.
    this.#requests = this.#requests.then(async () => {
      const watching = this.#isOnScreen && !document.hidden;
      if (!api.clientId || this.#live.hidden || !(watching || this.#wasWatching)) return;
      this.#wasWatching = watching;
      if (watching) refreshSettings();
      const snapshot = await this.#call("watch", { client_id: api.clientId, watching });
      if (watching && snapshot) this.#show(snapshot);
    }).catch(console.error);
  }

  async #call(route, body) {
    try {
      return await post(route, body);
    } catch (error) {
      app.extensionManager.toast.add({ severity: "warn", summary: "Spillway", detail: error.message, life: 6000 });
    }
  }

  async #free(id, memory) {
    const snapshot = await this.#call("free", { id, memory });
    if (snapshot) this.#show(snapshot);
    refreshOutcomes();
  }

  #show({ job, pools, models, left_to_comfyui }) {
    this.#job.show(job);
    this.#cache.refresh();
    this.#left.show(left_to_comfyui);
    this.#pools.show({ pools, models: models.map(({ id, name, kind }) => ({ id, name, kind })) });
    this.#empty.hidden = models.length > 0;
    // Ids start again with the server, so they alone do not tell that a card is still the same model's.
    const byKey = new Map(models.map((model) => [JSON.stringify([model.id, model.name]), model]));
    for (const [key, card] of this.#cards) {
      if (byKey.has(key)) continue;
      card.root.remove();
      this.#cards.delete(key);
    }
    for (const [key, model] of byKey) {
      if (!this.#cards.has(key)) {
        const card = new ModelCard(model, (memory) => this.#free(model.id, memory));
        // The diffusion model is what users come to see.
        this.#models[model.kind === "model" ? "prepend" : "append"](card.root);
        this.#cards.set(key, card);
      }
      this.#cards.get(key).show(model);
    }
  }
}
