// A line on each of our nodes that says what its model's latest run did.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const LINE_HEIGHT = 16;
const MARGIN = 4;

const outcomes = new WeakMap();

export function addOutcome(node) {
  const box = element("div", { class: "spillway-outcome" });
  const height = () => node.outputs.length * LINE_HEIGHT + 2 * MARGIN;
  const options = { serialize: false, margin: MARGIN, getMinHeight: height, getMaxHeight: height };
  // The option keeps it out of the job, and the property out of the saved workflow.
  node.addDOMWidget("outcome", "spillway-outcome", box, options).serialize = false;
  outcomes.set(node, { box, byKind: new Map() });
}

/** In a job, a node inside subgraphs is named by its path, such as 12:5. */
function nodeAt(path) {
  return path.split(":").reduce((outer, id) => outer?.subgraph?.getNodeById(id), { subgraph: app.graph });
}

export function listenForOutcomes() {
  api.addEventListener("spillway.outcome", ({ detail: { workflow, nodes, kind, text } }) => {
    if (workflow && workflow !== app.graph.id) return;
    for (const [path, type] of Object.entries(nodes)) {
      const node = nodeAt(path);
      if (node?.comfyClass !== type) continue;
      const { box, byKind } = outcomes.get(node);
      const lines = node.outputs.length > 1 ? byKind.set(kind, `${kind.toUpperCase()}: ${text}`).values() : [text];
      box.replaceChildren(...[...lines].map((line) => element("div", { title: line }, line)));
    }
  });
}
