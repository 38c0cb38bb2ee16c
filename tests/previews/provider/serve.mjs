// Serves the issuer in ISSUER, with the certificate and key in the file PEM. Any password signs in, and each user is in one group.
import { readFileSync } from 'node:fs'
import { createServer } from 'node:https'
import Provider from 'oidc-provider'

const provider = new Provider(process.env.ISSUER, {
  clients: ['berth', 'another'].map((id) => ({ client_id: id, token_endpoint_auth_method: 'none', redirect_uris: ['http://localhost:8000/'] })),
  claims: { openid: ['sub', 'groups'] },
  conformIdTokenClaims: false,
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id, groups: ['developers', 'system:masters'] }) }),
})
const pem = readFileSync(process.env.PEM)
createServer({ cert: pem, key: pem }, provider.callback()).listen(new URL(process.env.ISSUER).port)
