// Benchmark driver for pi-durable. Usage: node pi_durable.mjs WORKLOAD N SYNC DIR
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as delay } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";

const now = () => performance.now() / 1000;

const importStarted = now();
const { BACKGROUND_CONTEXT: ctx } = await import("@earendil-works/chord/context");
const { createModels, createProvider } = await import("@earendil-works/pi-ai/models");
const { fauxAssistantMessage, fauxProvider, fauxToolCall } = await import("@earendil-works/pi-ai/providers/faux");
const { createAssistantMessageEventStream } = await import("@earendil-works/pi-ai/utils/event-stream");
const { createRegistry, defineExtension, defineTask, defineTool, Harness } = await import("@earendil-works/pi-durable");
const { SqliteStorage } = await import("@earendil-works/pi-durable/storage/sqlite");
const { openNodeSqliteDatabase } = await import("@earendil-works/pi-durable/storage/sqlite/node");
const { num, obj } = await import("@earendil-works/pi-schema");
const importSeconds = now() - importStarted;

const SYNC_LEVELS = { normal: 1, full: 2 };
const PAYLOAD = "x".repeat(200);
const STEPS = ["reserved", "charged", "shipped"];
const UNFINISHED = 10;
const AGENT = { model: { provider: "faux", modelId: "faux-1" } };
const ROOT_TASK = { ownership: { kind: "conversation" } };

const [workload, size, sync, dir] = process.argv.slice(2);
const [kind, ...shape] = workload.split("-");
const n = Number(size);
let executed = 0; // Step, child and tool bodies run by this process.
let stall; // When set, a Counter calls it in place of its second step.

const range = (length) => Array.from({ length }, (_, i) => i);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const completed = (result) => ({ status: "terminal", outcome: { status: "completed", result } });
const memoryKb = (field) => Number(readFileSync("/proc/self/status", "utf8").match(`${field}:\\s*(\\d+)`)[1]);
const heapKb = () => process.memoryUsage().heapUsed / 1024;

function task(name, initial, phases) {
  const abort = (_, run, c) => run.commit(() => ({ status: "terminal", outcome: { status: "aborted" } }), c);
  return defineTask({ name, version: 1, initial: () => initial, phases, abort });
}

const Counter = task("counter", { phase: "step", count: 0 }, {
  step({ input, state }, run, c) {
    const { count } = state.checkpoint;
    if (count === input) return run.commit(() => completed(count), c);
    if (stall && count === 1) return stall();
    executed++;
    return run.commit(() => ({ status: "running", checkpoint: { phase: "step", count: count + 1 } }), c);
  },
});

const Child = task("child", { phase: "run" }, {
  run({ input }, run, c) {
    executed++;
    return run.commit(() => completed(input), c);
  },
});

const Parent = task("parent", { phase: "spawn" }, {
  spawn: ({ id, input }, run, c) => run.commit(async (tx) => {
    const on = [];
    for (const i of range(input)) on.push(await tx.createTask(Child, i, { ownership: { kind: "task", taskId: id } }));
    return { status: "waiting", on, policy: "allSettled", checkpoint: { phase: "collect", on } };
  }, c),
  async collect({ state }, run, c) {
    const outcomes = await run.outcomes(state.checkpoint.on, c);
    await run.commit(() => completed(sum(outcomes.map((outcome) => outcome.result))), c);
  },
});

// The last step's commit is also the task's end.
const Fulfil = task("fulfil", { phase: "step" }, {
  step({ input, state }, run, c) {
    const { notes, ...rest } = state.checkpoint.order ?? input;
    const order = { ...rest, notes: [...notes, STEPS[notes.length]] };
    const next = { status: "running", checkpoint: { phase: "step", order } };
    return run.commit(() => (order.notes.length === STEPS.length ? completed(order) : next), c);
  },
});

const Sleeper = task("sleeper", { phase: "sleep" }, {
  async sleep(_, run, c) {
    await run.sleepUntil(run.now() + 3_600_000, { phase: "wake" }, c);
    executed++;
  },
  wake: (_, run, c) => run.commit(() => completed(null), c),
});

function tool(name, execute, extra = {}) {
  return defineTool({ name, description: name, parameters: obj({ i: num() }), replay: "safe", execute, ...extra });
}

const tools = [
  tool("lookup", async () => {
    executed++;
    return { output: [{ type: "text", text: PAYLOAD }] };
  }),
  tool("echo", async ({ i }) => {
    executed++;
    return { structuredOutput: i };
  }, { structuredOutputSchema: num() }),
  tool("outer", async (_, api, c) => {
    let total = 0;
    for (const i of range(n)) total += (await api.executeTool("echo", { i }, c, { progress: false })).structuredOutput;
    return { output: [{ type: "text", text: String(total) }] };
  }),
];

// Calls `toolName` once a turn for `turns` turns, then answers. It takes constant time, unlike the
// stock faux provider, which renders the whole transcript on every request to estimate tokens.
function scriptedModel(toolName, turns) {
  const stream = (_, { messages }) => {
    const last = messages.at(-1);
    const i = last.role === "toolResult" ? Number(last.toolCallId) + 1 : 0;
    const message = i < turns
      ? fauxAssistantMessage(fauxToolCall(toolName, { i }, { id: String(i) }), { stopReason: "toolUse" })
      : fauxAssistantMessage("done");
    const events = createAssistantMessageEventStream();
    events.push({ type: "done", reason: message.stopReason, message: structuredClone(message) });
    events.end();
    return events;
  };
  const auth = { apiKey: { name: "none", resolve: async () => ({ auth: {} }) } };
  return createProvider({ id: "faux", auth, models: fauxProvider({ api: "faux" }).models, api: { stream, streamSimple: stream } });
}

let database, harness, root;

async function open(provider) {
  database = await openNodeSqliteDatabase(join(dir, "journal.sqlite"));
  await database.exec(`PRAGMA synchronous = ${sync}`);
  const models = createModels();
  if (provider) models.setProvider(provider);
  const registry = createRegistry();
  registry.install(defineExtension({ name: "bench", tasks: [Counter, Child, Parent, Fulfil, Sleeper], tools }));
  const settings = { compaction: { enabled: false } };
  harness = await Harness.open(await SqliteStorage.open(database), { models, registry, settings }, ctx);
  root = await harness.root(ctx, { agent: AGENT });
  harness.resume();
}

const start = (definition, inputs) => root.commit(async (tx) => {
  const ids = [];
  for (const input of inputs) ids.push(await tx.createTask(definition, input, ROOT_TASK));
  return ids;
}, ctx);
const results = (ids) => Promise.all(ids.map(async (id) => (await harness.waitForTask(id, ctx)).state.outcome.result));

async function runTasks(definition, inputs, expected, bodies) {
  await open();
  const started = now();
  const values = await results(await start(definition, inputs));
  const seconds = now() - started;
  assert.deepEqual(values, expected);
  assert.equal(executed, bodies);
  return { seconds };
}

async function runChats(chats, turns, toolName, expectedOutput, bodies) {
  await open(scriptedModel(toolName, turns));
  const started = now();
  const conversations = await Promise.all(range(chats).map(async () => {
    const conversation = await harness.createConversation({ ownership: { kind: "ownerless" }, agent: AGENT }, ctx);
    const submission = await conversation.submit({ type: "input", content: "go" }, ctx);
    assert.equal((await submission.wait(ctx)).status, "done");
    return conversation;
  }));
  const seconds = now() - started;
  for (const conversation of conversations) {
    const { messages } = await conversation.context(ctx);
    const outputs = messages.filter(({ role }) => role === "toolResult").map(({ content }) => content[0].text);
    assert.deepEqual(outputs, Array(turns).fill(expectedOutput));
    assert.equal(messages.at(-1).content[0].text, "done");
  }
  assert.equal(executed, bodies);
  return { seconds };
}

// As in orders.py, on plain objects.
async function runOrders(callers, lineCount) {
  const title = "A tin of loose black tea, 250 g";
  async function fulfilEach(first, end) {
    const latencies = [];
    let next = first;
    await Promise.all(range(callers).map(async () => {
      while (next < end) {
        const [i, began] = [next++, now()];
        const lines = range(lineCount).map((k) => ({ sku: `sku-${i}-${k}`, title, count: k + 1, cents: 450 + k }));
        const [order] = await results(await start(Fulfil, [{ id: `o-${i}`, customer: `c-${i % 97}`, lines, notes: [] }]));
        assert.deepEqual([order.id, order.notes, order.lines.length], [`o-${i}`, STEPS, lineCount]);
        latencies.push(1000 * (now() - began));
      }
    }));
    return latencies;
  }
  await open();
  await fulfilEach(n, n + 1 + Math.floor(n / 10));
  const started = now();
  const latencies = await fulfilEach(0, n);
  const seconds = now() - started;
  latencies.sort((a, b) => a - b);
  return { seconds, p50_ms: latencies[Math.floor(n / 2)], p99_ms: latencies[Math.floor((n * 99) / 100)] };
}

const workloads = {
  orders: () => runOrders(Number(shape.at(-1)), shape.includes("100kb") ? 1150 : 20),
  steps: () => runTasks(Counter, [n], [n], n),
  tasks: () => runTasks(Counter, Array(n).fill(3), Array(n).fill(3), 3 * n),
  fanout: () => runTasks(Parent, [n], [sum(range(n))], n),
  nested: () => runChats(1, 1, "outer", String(sum(range(n))), n),
  turns: () => runChats(1, n, "lookup", PAYLOAD, n),
  chats: () => runChats(n, 5, "lookup", PAYLOAD, 5 * n),

  // The first half of `reopen`, run in its own process: it dies with ten tasks in their second step.
  async _build() {
    await open();
    assert.equal(sum(await results(await start(Counter, Array(n).fill(1)))), n);
    let stalled = 0;
    stall = () => new Promise(() => stalled++);
    const ids = await start(Counter, Array(UNFINISHED).fill(3));
    while (stalled < UNFINISHED) await delay(5);
    process.stdout.write(JSON.stringify(ids), () => process.exit(0));
    await new Promise(() => {});
  },

  async reopen() {
    const ids = JSON.parse(execFileSync(process.execPath, [process.argv[1], "_build", size, "normal", dir]));
    const started = now();
    await open();
    const values = await results(ids);
    const seconds = now() - started;
    assert.deepEqual(values, Array(UNFINISHED).fill(3));
    assert.equal(executed, 2 * UNFINISHED);
    return { seconds, per_second: UNFINISHED / seconds };
  },

  async parked() {
    setFlagsFromString("--expose-gc");
    const collect = runInNewContext("gc");
    await open();
    collect();
    const [before, heapBefore] = [memoryKb("VmRSS"), heapKb()];
    const started = now();
    // A hundred at a time: starting all at once would measure the burst, not the parked tasks.
    while (executed < n) {
      const target = Math.min(n, executed + 100);
      await start(Sleeper, Array(target - executed).fill(null));
      while (executed < target) await delay(1);
    }
    const seconds = now() - started;
    collect();
    const [grown, heapGrown] = [memoryKb("VmRSS") - before, heapKb() - heapBefore];
    const { tasks } = await harness.inspect(ctx);
    assert.equal(tasks.filter(({ record }) => record.state.status === "sleeping").length, n);
    return { seconds, kb_per_task: grown / n, heap_kb_per_task: heapGrown / n };
  },

  async startup() {
    const started = now();
    await open();
    const seconds = importSeconds + now() - started;
    return { seconds, per_second: 1 / seconds, import_seconds: importSeconds };
  },
};

assert(Object.hasOwn(workloads, kind) && n > 0 && sync in SYNC_LEVELS && dir, "usage: WORKLOAD N normal|full DIR");
assert(!existsSync(join(dir, "journal.sqlite")), "DIR already holds a journal");
const figures = await workloads[kind]();

const pragma = async (name) => Object.values(await database.get(`PRAGMA ${name}`))[0];
assert.deepEqual([await pragma("journal_mode"), await pragma("synchronous")], ["wal", SYNC_LEVELS[sync]]);
const line = {
  peer: "pi-durable", workload, n, sync,
  seconds: figures.seconds,
  per_second: n / figures.seconds,
  peak_rss_mb: memoryKb("VmHWM") / 1024,
  db_bytes: (await pragma("page_count")) * (await pragma("page_size")),
  ...figures,
};
await harness.close(ctx);
console.log(JSON.stringify(line, (_, value) => (typeof value === "number" ? Number(value.toFixed(4)) : value)));
