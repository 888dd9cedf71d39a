// Holds a streamed tool round with the gateway at argv[2], on the conversation from stdin, and prints the answer.
import { json } from "node:stream/consumers";
import OpenAI from "openai";

const client = new OpenAI({ baseURL: process.argv[2], apiKey: "k" });
const weather = {
  name: "weather",
  parameters: { type: "object", properties: { city: { type: "string" } } },
  parse: JSON.parse,
  function: ({ city }) => `Rain in ${city}`,
};
const runner = client.chat.completions.runTools({
  model: "model",
  messages: await json(process.stdin),
  tools: [{ type: "function", function: weather }],
  stream: true,
});
runner.on("content", (delta) => process.stdout.write(delta));
await runner.done();
