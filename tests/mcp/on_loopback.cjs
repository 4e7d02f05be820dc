// The conformance suite's servers would listen on every interface.
const net = require("node:net");

const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ...rest) {
  // With a host, `listen` would be asynchronous, and the suite reads the port at once.
  if (typeof port !== "number") return listen.call(this, port, ...rest);
  const handle = net._createServerHandle("127.0.0.1", port, 4);
  return listen.call(this, handle, ...rest.filter((it) => typeof it === "function"));
};
