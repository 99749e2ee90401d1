// Submits each form[data-submit] with fetch, so that a network or server failure leaves the page
// and the entered text in place. A form is submitted once at a time.

const REQUEST_TIMEOUT_MS = 20000;
const NETWORK_FAILURE = "Maculink did not answer, so this may not have been recorded. Your entries are kept: send them again.";
const LOGIN_FAILURE = "Nothing was recorded, because your login has ended or changed. Log in again in another tab, then send this again.";

async function submitForm(form) {
  const body = new URLSearchParams(new FormData(form));
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(form.action, { method: "POST", body, signal }).catch(() => null);
  if (response?.redirected) {
    // Without a fragment, an unchanged URL reloads the page and keeps its scroll position.
    return response.url === location.href.split("#")[0] ? location.reload() : location.assign(response.url);
  }
  // The request was rejected and changed nothing. A native submission shows the server's page for it.
  if ([409, 422].includes(response?.status)) return form.submit();
  showFailure(form, [401, 403].includes(response?.status) ? LOGIN_FAILURE : NETWORK_FAILURE);
  form.ariaBusy = null;
}

function showFailure(form, text) {
  const message = Object.assign(document.createElement("p"), { className: "submit-error field-error", role: "alert", textContent: text });
  form.append(message);
  message.scrollIntoView({ block: "nearest" });
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-submit]")) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  form.querySelector(".submit-error")?.remove();
  submitForm(form);
});

document.addEventListener("keydown", (event) => {
  const panel = document.querySelector("details[open]:has(.form-panel)");
  if (event.key !== "Escape" || !panel) return;
  panel.open = false;
  panel.querySelector("summary").focus();
});

// Another form, or a link, must not discard a reason that has been typed and not sent.
addEventListener("beforeunload", (event) => {
  const reason = document.querySelector("form:not([aria-busy]) textarea");
  if (reason && reason.value !== reason.defaultValue) event.preventDefault();
});

addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
});
document.querySelector(".form-panel .field-error")?.scrollIntoView({ block: "nearest" });
