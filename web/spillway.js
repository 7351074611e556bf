// The entry point. ComfyUI loads every module in this folder, so the others do nothing until they are called.
import { app } from "../../scripts/app.js";
import { blameTheBudget } from "./blame.js";
import { element } from "./dom.js";
import { giveGraphAnId } from "./graph.js";
import { addOutcome, followOutcomes, refreshOutcomes } from "./outcomes.js";
import { Panel } from "./panel.js";
import { dialogSettings } from "./settings.js";
import { claimQueuedJobs, followNames } from "./workflows.js";

blameTheBudget(); // Now, so that it hears of an error before ComfyUI does.

app.registerExtension({
  name: "Spillway",
  settings: dialogSettings(),

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("spillway.css", import.meta.url) }));
    followNames();
    followOutcomes();
    claimQueuedJobs(refreshOutcomes);
    const panel = new Panel();
    app.extensionManager.registerSidebarTab({
      id: "spillway",
      icon: "pi pi-gauge",
      title: "Spillway",
      tooltip: "Spillway: memory and speed",
      type: "custom",
      render: (container) => panel.showIn(container),
    });
  },

  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Spillway")) return;
    giveGraphAnId(); // The lines of an unsaved workflow are kept by it.
    addOutcome(node);
  },
});
