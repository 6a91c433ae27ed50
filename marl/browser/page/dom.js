// Builds elements. Text only ever becomes a text node, so no name or info can become markup.
"use strict";

// element("td.number", { title: "..." }, "text", child, [more children]). Properties are optional.
function element(description, ...children) {
  const [name, ...classes] = description.split(".");
  const made = document.createElement(name || "div");
  made.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(made, properties);
    Object.assign(made.style, style);
  }
  return fill(made, children);
}

function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return parent;
}

// `options` are values, or pairs of a value and its label.
function menu(label, options, chosen, onChoose) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const items = pairs.map(([value, text]) => element("option", { value, selected: value === chosen }, text));
  return element("select", { ariaLabel: label, onchange: (event) => onChoose(event.target.value) }, items);
}

function notices(texts) {
  return texts.filter(Boolean).map((text) => element("p.notice", text));
}

function number(value) {
  if (typeof value !== "number") return "";
  return value.toLocaleString("en", Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

// Any action or observation, on one line.
function inWords(value) {
  if (Array.isArray(value)) return value.map(inWords).join("  ");
  if (value?.constructor === Object) {
    return Object.entries(value).map(([key, part]) => `${key}: ${inWords(part)}`).join(", ");
  }
  return typeof value === "number" ? String(Number.isInteger(value) ? value : +value.toPrecision(3)) : String(value ?? "");
}
