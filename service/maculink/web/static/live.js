// Polls the current page and patches each [data-live] element. Only nodes that differ are changed,
// which preserves focus, selection and scroll position.

const POLL_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 10000;

const patientBar = document.getElementById("study");
const sourceUrl = patientBar?.dataset.source ?? location.pathname + location.search;
let lastResponseTime = new Date();
let timerId;
let isPolling = false;
let isLoggedOut = false;
let noticeText = "";

async function pollPage() {
  if (isPolling) return;
  isPolling = true;
  clearTimeout(timerId);
  try {
    const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
    const response = await fetch(sourceUrl, { redirect: "manual", signal });
    if (response.type === "opaqueredirect") handleLogout();
    // With an invalid filter, the worklist has status 422 and lists the studies without that filter.
    else if (response.ok || response.status === 422) updatePage(await response.text());
    else handleConnectionLoss();
  } catch {
    handleConnectionLoss();
  }
  isPolling = false;
  timerId = setTimeout(pollPage, POLL_INTERVAL_MS);
}

function updatePage(html) {
  if (isLoggedOut) return location.assign(sourceUrl); // another tab has logged in again
  const newDocument = new DOMParser().parseFromString(html, "text/html");
  const focusedElement = document.activeElement;
  for (const element of document.querySelectorAll("[data-live]")) {
    patchNode(element, newDocument.getElementById(element.id));
  }
  // A new login in another tab changes the token, and this page's forms must go on working.
  const { value: csrfToken } = newDocument.querySelector("[name=csrf]");
  for (const input of document.querySelectorAll("[name=csrf]")) input.value = csrfToken;
  // Moving an element removes its focus.
  if (focusedElement?.id && focusedElement !== document.activeElement) {
    document.getElementById(focusedElement.id)?.focus({ preventScroll: true });
  }
  document.title = newDocument.title;
  document.body.classList.remove("out-of-date");
  lastResponseTime = new Date();
  // Findings are never patched, because a decision must cover only what was displayed.
  const hasChanged = patientBar && newDocument.getElementById("study").dataset.version !== patientBar.dataset.version;
  showNotice(hasChanged ? "This study has changed since you opened it." : "", "Show it as it is now");
  document.dispatchEvent(new Event("page-updated"));
}

function patchNode(node, newNode) {
  if (node.isEqualNode(newNode)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = newNode.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) node.setAttribute(name, value);

  const unmatchedChildren = [...node.childNodes];
  const children = [...newNode.childNodes].map((newChild) => {
    const index = unmatchedChildren.findIndex((child) => child.nodeName === newChild.nodeName && child.id === newChild.id);
    if (index < 0) return newChild;
    const [child] = unmatchedChildren.splice(index, 1);
    patchNode(child, newChild);
    return child;
  });
  for (const child of unmatchedChildren) child.remove();
  children.forEach((child, index) => {
    const currentChild = node.childNodes[index] ?? null;
    if (currentChild !== child) node.insertBefore(child, currentChild);
  });
}

function handleConnectionLoss() {
  if (isLoggedOut) return;
  const time = lastResponseTime.toLocaleTimeString("en-GB", { timeStyle: "short" });
  document.body.classList.add("out-of-date");
  document.title = "Not updating · Maculink";
  showNotice(`Maculink has not answered since ${time}. This page is out of date, and may be missing urgent studies. Still trying.`);
}

function handleLogout() {
  isLoggedOut = true;
  document.getElementById("main").replaceChildren();
  document.title = "Logged out · Maculink";
  showNotice("Your login has ended, so this page has stopped updating.", "Log in again");
}

function showNotice(text, linkText) {
  if (text === noticeText) return; // a screen reader would announce it again
  noticeText = text;
  for (const container of document.querySelectorAll("[data-notices]")) {
    container.replaceChildren();
    if (!text) continue;
    const paragraph = container.appendChild(document.createElement("p"));
    paragraph.append(text, " ");
    if (linkText) {
      paragraph.append(Object.assign(document.createElement("a"), { href: sourceUrl, textContent: linkText }));
    }
  }
}

// Sticky elements stack under each other, so the stylesheets need their heights.
function publishHeight(element, property) {
  const setProperty = () => document.documentElement.style.setProperty(property, `${element.offsetHeight}px`);
  new ResizeObserver(setProperty).observe(element);
}

publishHeight(document.getElementById("notices"), "--notices-height");
if (patientBar) publishHeight(patientBar, "--patient-bar-height");

timerId = setTimeout(pollPage, POLL_INTERVAL_MS);
// Browsers throttle a hidden tab's timers, and restore a stale page from the back/forward cache.
document.addEventListener("visibilitychange", () => document.hidden || pollPage());
addEventListener("pageshow", (event) => event.persisted && pollPage());
