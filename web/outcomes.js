// A line on each of our nodes that says what its model's latest run did. The server keeps them.
import { api } from "../../scripts/api.js";
import { element, Part } from "./dom.js";
import { isLinked, nodesAlong } from "./graph.js";
import { activeWorkflow, linesOf, onChangeOfWorkflow } from "./workflows.js";

const LINE_HEIGHT = 16;
const MARGIN = 4;
// Nothing announces that ComfyUI has unloaded a model.
const MS_BETWEEN_LOOKS = 3000;
// A workflow that is loaded again has new nodes, and so has one that is about to become the active one.
const MS_UNTIL_LOADED = 500;

const boxes = new WeakMap();
let known = { workflow: null, lines: [] };
let filled = [];
let requests = 0;
let nextLook;
let nextDrawing;

export function addOutcome(node) {
  const line = ({ text, is_error }) => element("div", { title: text, class: is_error ? "spillway-error" : "" }, text);
  const box = new Part("spillway-outcome", (lines) => lines.map(line));
  const height = () => node.outputs.length * LINE_HEIGHT + 2 * MARGIN;
  const options = { serialize: false, hideInPanel: true, margin: MARGIN, getMinHeight: height, getMaxHeight: height };
  // The option keeps it out of the job, and the property out of the saved workflow.
  node.addDOMWidget("outcome", "spillway-outcome", box.root, options).serialize = false;
  boxes.set(node, box);
  clearTimeout(nextDrawing);
  nextDrawing = setTimeout(draw, MS_UNTIL_LOADED);
}

function hasChanged(node, values) {
  const differs = ({ name, value }) => name in values && !isLinked(node, name) && value !== values[name];
  return node.widgets.some(differs);
}

function draw() {
  const byNode = new Map();
  for (const line of known.workflow === activeWorkflow() ? known.lines : []) {
    const nodes = nodesAlong(line.node);
    const node = nodes.at(-1);
    if (node?.comfyClass !== line.class_type) continue;
    const isOff = nodes.some(({ mode }) => mode !== LiteGraph.ALWAYS);
    if (isOff || hasChanged(node, line.values)) {
      byNode.set(node, [{ text: isOff ? "Not in use" : "Changed since its last run" }]);
    } else {
      const text = node.outputs.length > 1 ? `${line.kind.toUpperCase()}: ${line.text}` : line.text;
      // A subgraph that is used twice has one node for both.
      byNode.set(node, [...(byNode.get(node) ?? []), { ...line, text }].slice(-node.outputs.length));
    }
  }
  for (const node of new Set([...filled, ...byNode.keys()])) boxes.get(node)?.show(byNode.get(node) ?? []);
  filled = [...byNode.keys()];
}

export async function refreshOutcomes() {
  const [workflow, request] = [activeWorkflow(), ++requests];
  clearTimeout(nextLook);
  draw();
  const lines = await linesOf(workflow);
  if (!lines || request !== requests) return;
  known = { workflow, lines };
  draw();
  if (!document.hidden && lines.some((line) => line.is_held)) {
    nextLook = setTimeout(refreshOutcomes, MS_BETWEEN_LOOKS);
  }
}

export function followOutcomes() {
  for (const event of ["spillway.outcome", "reconnected"]) api.addEventListener(event, refreshOutcomes);
  api.addEventListener("graphChanged", draw);
  onChangeOfWorkflow(refreshOutcomes);
  document.addEventListener("visibilitychange", refreshOutcomes);
}
