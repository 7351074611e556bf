// The graph of the open workflow.
import { app } from "../../scripts/app.js";

function rootGraph() {
  return app.rootGraph ?? app.graph;
}

/** In a job, a node inside subgraphs is named by its path, such as 12:5. Gives the nodes on the way, or none. */
export function nodesAlong(path) {
  const nodes = [];
  for (const id of path.split(":")) {
    const node = (nodes.length ? nodes.at(-1).subgraph : rootGraph())?.getNodeById(id);
    if (!node) return [];
    nodes.push(node);
  }
  return nodes;
}

export function isLinked(node, inputName) {
  return node.inputs.some((input) => input.name === inputName && input.link != null);
}

/** One that was cleared, or came from the API format, has none, and would get one only when it is loaded again. */
export function giveGraphAnId() {
  if (/^[0-]+$/.test(rootGraph()?.id)) rootGraph().id = LiteGraph.uuidv4();
}
