listen: ":7443"
publicNames: [Berth.Example.org.]
clusters: [{name: web, version: v1.34.0, owner: "did:web:example.org", sleepAfter: 90m, minNodes: 1, vault: true}, {name: b, sleepAfter: 0s}]
spares: 0
kubernetes: {version: 1.33.4, paths: {v1.33.4: /opt/k}, releaseURL: "https://mirror.example.org/k"}
postgres: {url: "postgres://u@db.example.org/berth", path: /opt/pg, maxConnections: 50, clusterConnections: 3}
vault: {openbao: {address: "https://bao.example.org", tokenFile: /etc/token, caFile: /etc/ca}, program: /bin/bao}
group: {name: rack, address: 192.0.2.1, maxClusters: 0}
network: {range: 10.100.0.0/16, ports: 20000 - 20999, bind: 192.0.2.1, allow: [192.0.2.7]}
limits: {memory: 1536Mi, cpus: 0.5, processes: 256, storage: 1G, writeRate: 1Mi, startTime: 1m, keepFree: 0, saveMemory: true}
certificates: {lifetime: 48h}
nodes:
  max: 3
  podsPerNode: 9
  hold: 1m
  smallest: {cpus: 2}
  shared: {memory: 8Gi, disk: 50Gi}
  lifetime: 2h
  bootTimeout: 5m
  bidderPause: 1m
  policy: Open
  policyArgs: {a: b}
  userData: "#cloud-config\nruncmd: [a && b]\n"
  mirrors: {Docker.io: ["https://mirror.example.org"]}
  downloads: {dir: /d, base: "https://example.org/d/", agent: {x86_64: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa, aarch64: bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb}}
links:
  port: 4000
  addresses: [192.0.2.1]
  relay: berthaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
  peers: [aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa]
  dispatcher: {url: "https://apps.example.org", listen: ":444", certFile: /c, keyFile: /k}
market:
  bidder:
    handle: "@Seller.example.org"
    password: xxxxx
    pds: https://pds.example.org
    trust: ["did:web:example.org"]
    policy: open
    policyArgs: {a: b}
    comms: both
    endpoint: {dispatcher: true}
    suspend: true
    sell: {cpus: 4, memory: 8Gi, cpuOvercommit: 1.5, maxDisk: 9Gi, perRequester: {cpus: 1, memory: 1Gi}, maxGuests: -1, maxBids: 5, maxLifetime: 1h,
      bandwidthMbit: 10, allowMail: true, image: {url: "https://example.org/i", sha256: cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc}}
  requester: {handle: buyer.example.org, password: xxxxx, endpoint: {sharedPort: true}}
  plcUrl: https://plc.example.org
  relays: [https://relay.example.org]
  caFile: /ca
  hosts: {a.example.org: "192.0.2.1:443"}
sharedPort: {url: "https://berth.example.org", listen: ":443", acmeDirectory: "https://acme.example.org", dispatcher: true}
gateway:
  operator: did:web:example.org
  policy: open
  admit: ["did:web:example.org"]
  endpoint: {url: "https://gateway.example.org", acmeDirectory: "https://acme.example.org"}
  bidders: ["did:web:example.org"]
  sleepAfter: 1h
  quota: {accounts: 1, clustersPerAccount: 2, storedPerAccount: 1Gi}
  suspend: true
  ssh: {listen: ":22", cpus: 1, memory: 1Gi}
backups:
  - {name: a, every: 1h, clusters: [web], directory: /b}
  - name: b
    every: 2h
    keep: 3
    recipients: [age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p]
    s3: {endpoint: "https://s3.example.org", region: r, bucket: bucket, prefix: p, accessKey: a, secretKey: xxxxx, caFile: /ca}
  - {name: c, every: 3h, recipients: [age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p], s3: {endpoint: "https://s3.example.org", bucket: bucket, credentialsFile: /c}}
dataDisk: {device: /dev/sdb, wipe: true}
install: {device: /dev/sdc}
encryptData: true
updateKeys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAC1h2aV+0PaShEAd3ATJKn1IAh6HUixtVpzc0osarCX]
hostname: pier.example.org
ssh_authorized_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIFHEK3uqeDmBx+5wneJFSZ8wuL2Mp79JZY5xSenelNaV]
ntp: {enabled: false, servers: [a.example.org], pools: [b.example.org]}
