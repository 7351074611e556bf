// Ties jobs to the workflows that queued them.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { post } from "./server.js";

// The frontend has no event for a change of tab, and loads the graph before it changes the active workflow.
const MS_BETWEEN_LOOKS = 250;

const keys = new WeakMap();

function rootGraph() {
  return app.rootGraph ?? app.graph;
}

/** A copy may have its original's id, and a new workflow an old one's path. Saving changes both, so the first hold. */
export function activeWorkflowKey() {
  const workflow = app.extensionManager.workflow.activeWorkflow;
  if (!workflow) return "";
  if (!keys.has(workflow)) keys.set(workflow, `${workflow.activeState?.id} ${workflow.path}`);
  return keys.get(workflow);
}

export function onChangeOfWorkflow(listener) {
  let key;
  setInterval(() => {
    if (key === activeWorkflowKey()) return;
    key = activeWorkflowKey();
    listener();
  }, MS_BETWEEN_LOOKS);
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

export function claimQueuedJobs(afterwards) {
  let queueing;
  api.addEventListener("promptQueueing", () => (queueing = activeWorkflowKey())); // Older frontends lack it.
  api.addEventListener("promptQueued", () => {
    const claim = { client_id: api.clientId, workflow: queueing ?? activeWorkflowKey() };
    post("outcomes/claim", claim).then(afterwards, console.warn);
  });
}
