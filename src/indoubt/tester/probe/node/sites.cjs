// Names the line of the user's code behind each request, in a header that the tester takes off again.
// Following the code through every promise is slow, so the tester asks for it only in runs that a person will read.
"use strict";

const util = process.env.INDOUBT_NODE_SITES ? require("node:util") : {};

if (util.getCallSites) {
  const { createHook, executionAsyncResource } = require("node:async_hooks");
  const { subscribe } = require("node:diagnostics_channel");
  const { fileURLToPath } = require("node:url");

  const HEADER = "indoubt-site";
  const FRAMES = 50;
  const sites = new WeakMap(); // for each promise, timer or socket, the user's line that it goes back to
  let isLooking = false;

  const isUsers = ({ scriptName: name }) =>
    /^(\/|file:)/.test(name) && !name.includes("/node_modules/") && name !== __filename;

  // An SDK often sends from a callback of its own, when the user's line has long left the stack.
  const findSite = () => {
    if (!util.getCallSites(FRAMES, { sourceMap: false }).some(isUsers)) return sites.get(executionAsyncResource());
    const { scriptName: name, lineNumber } = util.getCallSites(FRAMES, { sourceMap: true }).find(isUsers) ?? {};
    return name && encodeURI(`${name.startsWith("file:") ? fileURLToPath(name) : name}:${lineNumber}`);
  };

  const withSite = (use) => {
    if (isLooking) return;
    isLooking = true;
    try {
      const site = findSite();
      if (site) use(site);
    } catch {
      // The agent must run the same without its line.
    } finally {
      isLooking = false;
    }
  };

  createHook({ init: (id, type, trigger, resource) => withSite((site) => sites.set(resource, site)) }).enable();
  subscribe("undici:request:create", ({ request }) => withSite((site) => request.addHeader(HEADER, site)));
  subscribe("http.client.request.created", ({ request }) => withSite((site) => request.setHeader(HEADER, site)));
}
