// The activity charts. Each series maps an interval to a value, or to null if it has no data.

import {
  createElement,
  createSvgElement,
  formatNumber,
  getElement,
  patchChildren,
  setText,
} from "./dom.js";

const [WIDTH, HEIGHT] = [300, 60];
const MAX_GAP_INTERVALS = 5; // a line continues across fewer than this many empty intervals
const getLatestValue = (values) => values.findLast((value) => value !== null);
const getMeanMs = (seconds, count) => (count ? (1000 * seconds) / count : null);
const getLatestLegend = (lines) => lines.map(({ name, values }) => [name, getLatestValue(values)]);

const CHARTS = [
  {
    title: "Throughput",
    unit: " tok/s",
    series: { output: (interval, seconds) => (interval.output_tokens ?? 0) / seconds },
    getLegend: ([{ values }], { output_tokens_per_second: currentRate }) => [
      ["now", currentRate],
      ["at the peak", Math.max(currentRate, ...values)],
    ],
  },
  {
    title: "Latency",
    unit: " ms",
    series: {
      "first token": (interval) => getMeanMs(interval.first_token_seconds, interval.first_tokens),
      "next token": (interval) => getMeanMs(interval.gap_seconds, interval.gaps),
    },
  },
  {
    title: "Queue",
    unit: "",
    serverWide: true,
    series: {
      running: (interval) => interval.running ?? 0,
      waiting: (interval) => interval.waiting ?? 0,
    },
  },
  {
    title: "KV cache",
    unit: "%",
    serverWide: true,
    series: { "in use": (interval) => 100 * (interval.kv_used ?? 0) },
  },
];

/** Returns the smallest of 1, 2, 5, 10, 20... that is at least `value`. */
function getAxisMax(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

function createPaths(values, axisMax, className) {
  const getX = (index) => (WIDTH * index) / (values.length - 1);
  const formatPoint = (value, index) =>
    `${getX(index).toFixed(1)} ${(HEIGHT * (1 - value / axisMax)).toFixed(1)}`;
  // A line breaks after MAX_GAP_INTERVALS nulls. "h0" renders an isolated value as a dot.
  const commands = values.map((value, index) => {
    if (value === null) return "";
    const isConnected =
      getLatestValue(values.slice(Math.max(0, index - MAX_GAP_INTERVALS), index)) !== undefined;
    return isConnected ? `L${formatPoint(value, index)}` : `M${formatPoint(value, index)}h0`;
  });
  const line = createSvgElement("path", { d: commands.join(""), class: `line ${className}` });
  if (values.includes(null)) return [line];
  return [
    createSvgElement("path", {
      d: `${commands.join("")}V${HEIGHT}H0Z`,
      class: `area ${className}`,
    }),
    line,
  ];
}

function createChart({ title, unit, series, serverWide, getLegend = getLatestLegend }, activity) {
  const heading = createElement("figcaption", "", title);
  if (serverWide && activity.scope !== "server") {
    const message = "This chart includes other keys' requests, so it requires a metrics key.";
    return createElement("figure", "", heading, createElement("p", "restricted", message));
  }
  const intervals = activity.intervals.slice(0, -1); // The last interval is incomplete.
  const lines = Object.entries(series).map(([name, getValue]) => ({
    name,
    values: intervals.map((interval) => getValue(interval, activity.interval_seconds)),
  }));
  const axisMax = getAxisMax(Math.max(...lines.flatMap(({ values }) => values)));
  const plot = createSvgElement("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: "none",
  });
  const legend = createElement("ul", "legend");
  lines.forEach(({ values }, index) => {
    plot.append(...createPaths(values, axisMax, `series-${index}`));
  });
  getLegend(lines, activity).forEach(([name, value], index) => {
    const number = createElement("b", "", value === undefined ? "–" : formatNumber(value) + unit);
    const className = index < lines.length ? `series-${index}` : "";
    legend.append(createElement("li", className, number, ` ${name}`));
  });
  heading.append(createElement("small", "", `0 to ${formatNumber(axisMax)}${unit}`));
  return createElement("figure", "", heading, plot, legend);
}

export function drawCharts(activity) {
  const minutes = Math.round((activity.intervals.length * activity.interval_seconds) / 60);
  const scopeLabel = activity.scope === "server" ? "This server" : "Your key's requests";
  setText(getElement("scope"), `${scopeLabel}, last ${minutes} minutes`);
  getElement("charts").classList.remove("stale");
  patchChildren(
    getElement("charts"),
    CHARTS.map((chart) => createChart(chart, activity)),
  );
}

/** Keeps the history, but removes the legends' values, which no longer describe the server. */
export function markChartsStale() {
  setText(getElement("scope"), "No current data");
  getElement("charts").classList.add("stale");
  for (const number of getElement("charts").querySelectorAll("b")) setText(number, "–");
}
