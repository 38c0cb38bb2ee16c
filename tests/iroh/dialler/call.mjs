// Sends standard input to the ticket in the first argument, as dumbpipe's protocol has it, and prints the answer.
import { readFileSync } from 'node:fs'
import iroh from '@number0/iroh'

const peer = iroh.EndpointTicket.fromString(process.argv[1]).endpointAddr()
const builder = iroh.Endpoint.builder()
builder.applyMinimal()
builder.relayMode(peer.relayUrl() ? iroh.RelayMode.customFromUrls([peer.relayUrl()]) : iroh.RelayMode.disabled())
const endpoint = await builder.bind()
const connection = await endpoint.connect(peer, [...Buffer.from('DUMBPIPEV0')])
const { send, recv } = await connection.openBi()
await send.writeAll([...Buffer.from('hello'), ...readFileSync(0)])
process.stdout.write(Buffer.from(await recv.readToEnd(1 << 20)))
await endpoint.close()
