// Runs Bluesky's PLC directory and PDS as they are published. Both listen on every address, so this belongs
// in a network namespace of its own. The arguments are a directory for their data, and the PDS's host name.
import { randomBytes } from 'node:crypto'
import plc from '@did-plc/server'
import { PDS, envToCfg, envToSecrets } from '@atproto/pds'

const { PlcServer, Database } = plc
await PlcServer.create({ db: Database.mock(), port: 2582 }).start()

const settings = {
  port: 2583,
  hostname: process.argv[2],
  didPlcUrl: 'http://localhost:2582',
  dataDirectory: process.argv[1],
  blobstoreDiskLocation: process.argv[1],
  serviceHandleDomains: ['.test'],
  devMode: true,
  inviteRequired: false,
  adminPassword: process.env.PDS_ADMIN_PASSWORD,
  rateLimitsEnabled: true,
  // An OAuth client's metadata is on the same test host.
  disableSsrfProtection: true,
}
for (const secret of ['jwtSecret', 'plcRotationKeyK256PrivateKeyHex']) {
  settings[secret] = randomBytes(32).toString('hex')
}
await (await PDS.create(envToCfg(settings), envToSecrets(settings))).start()
