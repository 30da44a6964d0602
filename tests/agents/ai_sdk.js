// Two turns with the Vercel AI SDK's default provider, which refers to stored items by id.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, prompt, note] = process.argv.slice(2);
const options = {
  model: createOpenAI({ baseURL, apiKey: "none" })("scripted"),
  tools: { read_note: tool({ inputSchema: z.object({}), execute: () => note }) },
  stopWhen: stepCountIs(2),
  maxRetries: 0,
};
const question = { role: "user", content: prompt };
const first = await generateText({ ...options, messages: [question] });
const second = streamText({ ...options, messages: [question, ...first.response.messages, question] });
console.log(JSON.stringify([first.text, await second.text]));
