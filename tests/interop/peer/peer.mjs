// Runs Bluesky's PLC directory and PDS as they are published. Both listen on every address, so this belongs
// in a network namespace of its own. The argument is a directory for their data.
import { randomBytes } from 'node:crypto'
import { createRequire } from 'node:module'
import { pathToFileURL } from 'node:url'

// The packages are installed in the working directory, and this file is not.
const find = createRequire(`${process.cwd()}/`).resolve
const load = async (name) => {
  const loaded = await import(pathToFileURL(find(name)))
  return { ...loaded.default, ...loaded }
}
const { PlcServer, Database } = await load('@did-plc/server')
const { PDS, envToCfg, envToSecrets } = await load('@atproto/pds')

await PlcServer.create({ db: Database.mock(), port: 2582 }).start()

const settings = {
  port: 2583,
  hostname: 'localhost',
  didPlcUrl: 'http://localhost:2582',
  dataDirectory: process.argv[2],
  blobstoreDiskLocation: process.argv[2],
  serviceHandleDomains: ['.test'],
  devMode: true,
  inviteRequired: false,
}
for (const secret of ['jwtSecret', 'adminPassword', 'plcRotationKeyK256PrivateKeyHex']) {
  settings[secret] = randomBytes(32).toString('hex')
}
await (await PDS.create(envToCfg(settings), envToSecrets(settings))).start()
