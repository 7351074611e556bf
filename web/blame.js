import { api } from "../../scripts/api.js";

export const BUDGET_NODE = "SpillwaySetVRAMBudget";

/** A budget is found to be too small only when its model runs, so the server's error names the node that ran it. */
export function blameTheBudget() {
  let latest;
  api.addEventListener("spillway.outcome", ({ detail }) => (latest = detail));
  api.addEventListener("execution_error", ({ detail }) => {
    if (latest?.blamed && latest.job === detail.prompt_id) {
      Object.assign(detail, { node_id: latest.blamed, node_type: BUDGET_NODE });
    }
  });
}
