// An application on the Vercel AI SDK. It takes a scenario and its settings, and prints a report as JSON.
import { createOpenAI } from "@ai-sdk/openai";
import { convertToModelMessages, generateText, readUIMessageStream, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const scenario = process.argv[2];
const settings = JSON.parse(process.argv[3]);
const provider = createOpenAI({ baseURL: settings.base_url, apiKey: settings.api_key });
const model = provider(settings.model);
const question = { role: "user", content: "What is the weather in Paris?" };

async function ask(request) {
  if (!settings.streamed) {
    return generateText({ model, ...request });
  }
  const result = streamText({ model, ...request });
  for await (const part of result.fullStream) {
    if (part.type === "error") {
      throw part.error;
    }
  }
  return result;
}

const inputTokens = async (result) => (await result.steps).at(-1).usage.inputTokens;
const details = {};

// The size of a second turn's prompt, with the SDK's defaults and with the earlier answer sent whole.
async function goOn(answer) {
  const messages = [question, ...answer, question];
  details.whole = await inputTokens(await ask({ messages, providerOptions: { openai: { store: false } } }));
  const result = await ask({ messages });
  details.referred = await inputTokens(result);
  return result;
}

const scenarios = {
  tool() {
    const weather = tool({
      description: "Tells the weather.",
      inputSchema: z.object({ city: z.string() }),
      execute: async () => "sunny",
    });
    return ask({ messages: [question], tools: { get_weather: weather }, stopWhen: stepCountIs(3) });
  },

  async conversation() {
    const first = await ask({ messages: [question] });
    details.first = { text: await first.text, reasoning: await first.reasoningText };
    return goOn((await first.response).messages);
  },

  // The answer goes to a browser and comes back, as with useChat.
  async page() {
    const stream = streamText({ model, messages: [question] }).toUIMessageStream();
    let shown;
    for await (shown of readUIMessageStream({ stream }));
    const textOf = (type) => shown.parts.map((part) => (part.type === type ? part.text : "")).join("");
    details.first = { text: textOf("text"), reasoning: textOf("reasoning") };
    return goOn(await convertToModelMessages([shown]));
  },
};

const result = await scenarios[scenario]();
const steps = await result.steps;
const report = {
  text: await result.text,
  calls: steps.flatMap((step) => step.toolCalls).map((call) => ({ name: call.toolName, input: call.input })),
  endings: steps.map((step) => step.finishReason),
  usage: await result.totalUsage,
  ...details,
};
console.log(JSON.stringify(report));
