// Calls a gateway with Bluesky's XRPC client, which checks each answer against the lexicons that the gateway publishes.
// Each line of standard input is a call or a frame to check, and each line of standard output its result.
import { createInterface } from 'node:readline'
import { XrpcClient } from '@atproto/xrpc'

const origin = process.argv[1]
const listing = await (await fetch(`${origin}/lexicons/`)).text()
const files = [...listing.matchAll(/href="([^"]+)"/g)].map(([, name]) => name)

// The client has no name for 409 and reports it as 400, so the status is noted as it arrives.
let status
const noting = (...request) => fetch(...request).then((response) => ((status = response.status), response))
const client = new XrpcClient({ service: origin, fetch: noting }, await Promise.all(files.map(async (name) => (await fetch(`${origin}/lexicons/${name}`)).json())))

async function perform({ nsid, token, input, frame, valid }) {
  if (frame) {
    client.lex.assertValidXrpcMessage(nsid, frame)
    return { status: 200 }
  }
  const query = client.lex.getDefOrThrow(nsid).type === 'query'
  if (valid) query ? client.lex.assertValidXrpcParams(nsid, input ?? {}) : client.lex.assertValidXrpcInput(nsid, input)
  const options = { headers: token ? { authorization: `Bearer ${token}` } : {}, encoding: query ? undefined : 'application/json' }
  const { data, headers } = await client.call(nsid, query ? input : undefined, query ? undefined : input, options)
  return { status: 200, data, headers }
}

for await (const line of createInterface({ input: process.stdin })) {
  const call = JSON.parse(line)
  const result = await perform(call).catch((fault) => {
    const declared = client.lex.getDefOrThrow(call.nsid).errors.some(({ name }) => name === fault.error)
    return { status: fault.headers ? status : 0, error: fault.error, message: String(fault.cause ?? fault.message), headers: fault.headers, declared }
  })
  console.log(JSON.stringify(result))
}
