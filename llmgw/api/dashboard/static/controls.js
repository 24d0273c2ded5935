// Dialogs, filters, selection and keys. Without this file, every action is still a page with a form.
"use strict";

(() => {
  const dialog = document.getElementById("dialog");
  const toast = document.getElementById("toast");
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const encoded = (form, submitter) => new URLSearchParams(new FormData(form, submitter));
  // Kept apart from the boxes, which a filter takes off the page.
  const picked = new Set(all("[data-pick]:checked").map((box) => box.value));
  let toastTimer, typingTimer, turn = 0, sending = false;

  // The server has answered, and has changed nothing.
  class Refusal extends Error {}

  function tell(words) {
    toast.textContent = words;
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => (toast.textContent = ""), 6000);
  }

  async function sheetAt(address, body) {
    const answer = await fetch(address, body ? { method: "POST", body } : {});
    if (answer.redirected) return location.reload();
    if (answer.status === 401) throw new Refusal("Your session has ended. Sign in from another tab, then send this again.");
    const text = await answer.text();
    const sheet = live.parse(text).querySelector("[data-sheet]");
    // An error's own page must not take the place of a form that has been filled in.
    if (sheet && (!body || answer.ok || sheet.matches("form"))) return sheet;
    throw new (answer.status < 500 ? Refusal : Error)(live.refusal(answer, text));
  }

  async function open(address) {
    const mine = ++turn;
    try {
      const sheet = await sheetAt(address);
      if (!sheet || mine !== turn) return;
      dialog.replaceChildren(sheet);
      if (!dialog.open) dialog.showModal();
      const empty = all("input:not([type=hidden]), textarea", sheet).find((field) => !field.value);
      if (empty?.required) empty.focus();
      if (sheet.matches("[data-eager]") && sheet.checkValidity()) send(sheet);
    } catch (error) {
      tell(error instanceof Refusal ? error.message : `The server does not answer: ${error.message}`);
    }
  }

  async function send(form, submitter) {
    clearTimeout(typingTimer);
    if (sending) return;
    const mine = ++turn, body = encoded(form, submitter);
    const acts = (sending = body.has("confirm") || !form.matches("[data-rehearsed]"));
    form.setAttribute("aria-busy", "true");
    try {
      const sheet = await sheetAt(form.action, body);
      if (sheet?.matches("[data-done]")) return finish(sheet);
      if (!sheet || mine !== turn) return;
      // The fields are left alone, with whatever has been typed since.
      const focused = form.querySelector("footer :focus");
      form.querySelector("#outcome").replaceChildren(...sheet.querySelector("#outcome").childNodes);
      form.querySelector("footer").replaceWith(sheet.querySelector("footer"));
      if (focused) form.querySelector("footer button").focus();
    } catch (error) {
      const note = Object.assign(document.createElement("p"), { className: "error", role: "alert" });
      const unknown = `That failed (${error.message}).${acts ? " Look at Events before you try again." : ""}`;
      note.textContent = error instanceof Refusal ? error.message : unknown;
      form.querySelector("#outcome").replaceChildren(note);
    } finally {
      if (acts) sending = false;
      form.removeAttribute("aria-busy");
    }
  }

  function finish(sheet) {
    if (sheet.dataset.goesTo && !sheet.matches("[data-stays]")) return location.assign(sheet.dataset.goesTo);
    if (sheet.matches("[data-stays]")) {
      dialog.replaceChildren(sheet);
      if (!dialog.open) dialog.showModal();
      sheet.querySelector("input, a").focus();
    } else {
      dialog.close();
      tell(sheet.dataset.done);
    }
    picked.clear();
    showPicked();
    live.refresh();
  }

  function showPicked() {
    const boxes = all("[data-pick]");
    for (const box of boxes) box.checked = picked.has(box.value);
    const hidden = picked.size - boxes.filter((box) => box.checked).length;
    for (const label of all("[data-picked]"))
      label.textContent = `${picked.size} selected${hidden ? `, ${hidden} not shown` : ""}`;
  }

  function filter(form) {
    const query = new URLSearchParams([...encoded(form)].filter(([, value]) => value));
    live.go(query.size ? `?${query}` : location.pathname);
  }

  // A secret does not stay in the page after its dialog.
  dialog.addEventListener("close", () => dialog.open || (++turn, dialog.replaceChildren()));

  document.addEventListener("click", async (event) => {
    const target = event.target.closest("a, button");
    if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (target.matches("[data-dialog]")) open(target.href);
    else if (target.matches("dialog [data-close]")) dialog.close();
    else if (target.matches("[data-swap]")) live.go(target.href);
    else if (target.matches("[data-copy]")) {
      const source = document.getElementById(target.dataset.copy);
      if (source.select) source.select();
      else getSelection().selectAllChildren(source);
      target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    } else return;
    event.preventDefault();
  });

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.matches("dialog form")) send(form, event.submitter);
    else if (form.matches("[data-filter]")) filter(form);
    else if (form.matches("[data-opens]")) {
      const address = event.submitter?.getAttribute("formaction") ?? form.getAttribute("action");
      const query = encoded(form, event.submitter);
      if (form.id === "picked") query.set("nodes", [...picked].join(" "));
      open(`${address}?${query}`);
    } else return;
    event.preventDefault();
  });

  document.addEventListener("input", ({ target }) => {
    const form = target.form;
    if (target.matches("[data-pick]")) {
      if (target.checked) picked.add(target.value);
      else picked.delete(target.value);
      return showPicked();
    }
    clearTimeout(typingTimer);
    if (form?.matches("[data-filter]")) typingTimer = setTimeout(() => filter(form), 200);
    if (form?.matches("dialog [data-rehearsed]")) {
      ++turn;
      form.querySelector("#confirm")?.setAttribute("disabled", "");
      if (form.matches("[data-eager]")) typingTimer = setTimeout(() => form.checkValidity() && send(form), 500);
    }
  });

  function neighbour(link, key) {
    const racks = all(".rack"), rack = link.closest(".rack"), links = all(".node a");
    if (key === "ArrowDown" || key === "ArrowUp") return links[links.indexOf(link) + (key === "ArrowUp" ? -1 : 1)];
    const beside = racks[racks.indexOf(rack) + (key === "ArrowLeft" ? -1 : 1)];
    const there = beside ? all(".node a", beside) : [];
    return there[Math.min(all(".node a", rack).indexOf(link), there.length - 1)];
  }

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || dialog.open) return;
    const search = document.querySelector("[type=search]");
    if (key === "/" && search && !target.matches("input:not([type=checkbox]), textarea, select")) search.select();
    else if (key.startsWith("Arrow") && target.matches(".node a")) neighbour(target, key)?.focus();
    else if (key === " " && target.matches(".node a")) target.parentNode.querySelector("[data-pick]")?.click();
    else if (key === "ArrowDown" && target === search) document.querySelector(".node a")?.focus();
    else return;
    event.preventDefault();
  });

  const theme = document.getElementById("theme"), root = document.documentElement;
  if (theme) {
    const label = () => (theme.textContent = `Theme: ${root.dataset.theme ?? "auto"}`);
    theme.hidden = false;
    label();
    theme.addEventListener("click", () => {
      root.dataset.theme = { light: "dark", dark: "auto" }[root.dataset.theme] ?? "light";
      label();
      localStorage.setItem("llmgw-theme", root.dataset.theme);
    });
  }
  document.addEventListener("refreshed", showPicked);
  showPicked();
  for (const log of all("[data-tail]")) log.scrollTop = log.scrollHeight;
})();
