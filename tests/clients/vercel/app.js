// An application on the Vercel AI SDK. It takes a scenario and its settings, and prints a report as JSON.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const scenario = process.argv[2];
const settings = JSON.parse(process.argv[3]);
const model = createOpenAI({ baseURL: settings.base_url, apiKey: settings.api_key })(settings.model);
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

let refusal = null;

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
    const messages = [question, ...(await first.response).messages, question];
    await ask({ messages }).catch((error) => {
      refusal = { status: error.statusCode, message: error.message };
    });
    return ask({ messages, providerOptions: { openai: { store: false } } });
  },
};

const result = await scenarios[scenario]();
const steps = await result.steps;
const report = {
  text: await result.text,
  calls: steps.flatMap((step) => step.toolCalls).map((call) => ({ name: call.toolName, input: call.input })),
  endings: steps.map((step) => step.finishReason),
  usage: await result.totalUsage,
  refusal,
};
console.log(JSON.stringify(report));
