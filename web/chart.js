import { swatch } from "./bars.js";
import { element, svg } from "./dom.js";
import { size, sizeAtLeast, time } from "./format.js";

const HEADROOM = 1.1;

/** Predicted step time against budget. Places are percentages, so that text keeps its size at any width. */
export function budgetChart({ curve, current, enough, is_trusted }) {
  const label = ({ budget_bytes, seconds }, format = sizeAtLeast) =>
    format(budget_bytes) + (is_trusted ? `, ${time(seconds)}` : "");
  const [least, most] = [curve[0].budget_bytes, curve.at(-1).budget_bytes];
  const slowest = Math.max(...curve.map((point) => point.seconds));
  const x = (point) => (100 * (point.budget_bytes - least)) / (most - least || 1);
  const y = (point) => 100 - (100 * point.seconds) / (slowest * HEADROOM || 1);
  const points = curve.map((point) => `${x(point)},${y(point)}`).join(" ");
  const dot = (point, className, r) =>
    svg(
      "circle",
      { class: className, cx: `${x(point)}%`, cy: `${y(point)}%`, r },
      svg("title", {}, label(point)),
    );
  const plot = svg(
    "svg",
    { role: "img", "aria-label": "Predicted step time against budget" },
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("polygon", { points: `0,100 ${points} 100,100` }),
      svg("polyline", { points }),
    ),
    ...curve.map((point) => dot(point, "spillway-hover", 7)),
    dot(enough, "spillway-enough", 6),
    dot(current, "spillway-current", 4),
  );
  const axis = (className, ...labels) =>
    element("div", { class: className }, ...labels.map((label) => element("span", {}, label)));
  const key = (className, name, point, format) =>
    element(
      "li",
      {},
      swatch(className),
      element("span", {}, name),
      element("b", {}, label(point, format)),
    );
  return [
    element("h4", {}, is_trusted ? "Predicted step time against vram" : "Step time against vram, roughly"),
    element(
      "div",
      { class: "spillway-chart" },
      axis("spillway-times", is_trusted ? time(slowest) : "time", "0"),
      plot,
      axis("spillway-budgets", sizeAtLeast(least), sizeAtLeast(most)),
    ),
    element(
      "ul",
      { class: "spillway-legend" },
      key("spillway-current", "Now", current, size),
      key("spillway-enough", "Full speed from", enough),
    ),
  ];
}
