// Makes an advised change in the graph.
import { app } from "../../scripts/app.js";
import { BUDGET_NODE } from "./blame.js";
import { isLinked, nodesAlong } from "./graph.js";

const GAP = 30;

function nodeOf(change) {
  return nodesAlong(change.node ?? change.after).at(-1);
}

function outputOf(loader, type) {
  return loader.outputs.findIndex((output) => output.type === type && output.links?.length);
}

/** Why the change cannot be made in the open workflow, or nothing. */
export function obstacleTo(change) {
  const node = nodeOf(change);
  const isThere = change.node ? node?.comfyClass === BUDGET_NODE : node && outputOf(node, change.type) >= 0;
  if (!isThere || node.mode !== LiteGraph.ALWAYS) return "The workflow has changed since that job.";
  const budget = change.node ? node : budgetAfter(node, change.type);
  if (!budget) return "";
  if (isLinked(budget, change.setting)) return `${change.setting} is linked in from elsewhere. Change it there.`;
  return widgetOf(budget, change).value === change.value ? "Applied. Run the workflow again." : "";
}

function widgetOf(budget, change) {
  return budget.widgets.find((widget) => widget.name === change.setting);
}

function linksFrom(loader, type) {
  return loader.outputs[outputOf(loader, type)].links.map((id) => loader.graph.getLink(id));
}

/** One that has been added since the job, if all of the loader's output goes through it. */
function budgetAfter(loader, type) {
  const [reader, ...others] = linksFrom(loader, type).map((link) => loader.graph.getNodeById(link.target_id));
  return !others.length && reader?.comfyClass === BUDGET_NODE && reader.mode === LiteGraph.ALWAYS ? reader : null;
}

function addBudgetAfter(loader, type) {
  const { graph } = loader;
  const readers = linksFrom(loader, type).map((link) => ({ ...link.resolve(graph), slot: link.target_slot }));
  const [output, budget] = [outputOf(loader, type), LiteGraph.createNode(BUDGET_NODE)];
  graph.add(budget);
  placeBeside(budget, loader);
  loader.connect(output, budget, 0);
  for (const { subgraphOutput, inputNode, slot } of readers) {
    if (subgraphOutput) subgraphOutput.connect(budget.outputs[0], budget);
    else budget.connect(0, inputNode, slot);
  }
  return budget;
}

/** To the loader's right, as far up as it takes to cover no other node. */
function placeBeside(node, loader) {
  const [width, height] = node.size;
  const margin = GAP + LiteGraph.NODE_TITLE_HEIGHT;
  const x = loader.pos[0] + loader.size[0] + GAP;
  let y = loader.pos[1];
  const isCovered = ({ pos, size }) =>
    x < pos[0] + size[0] && pos[0] < x + width && y < pos[1] + size[1] + margin && pos[1] < y + height + margin;
  const others = [...loader.graph.nodes, loader.graph.outputNode].filter((other) => other && other !== node);
  while (others.some(isCovered)) y -= GAP;
  node.pos = [x, y];
}

/** It is one step to undo. */
export function apply(change) {
  const { canvas } = app;
  const node = nodeOf(change);
  canvas.emitBeforeChange();
  try {
    const budget = change.node ? node : (budgetAfter(node, change.type) ?? addBudgetAfter(node, change.type));
    const widget = widgetOf(budget, change);
    widget.value = change.value;
    widget.callback?.(change.value);
    if (budget.graph === canvas.graph) canvas.selectItems([budget]);
  } finally {
    canvas.emitAfterChange();
  }
  canvas.setDirty(true, true);
}
