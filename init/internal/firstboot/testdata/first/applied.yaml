ssh_authorized_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIFHEK3uqeDmBx+5wneJFSZ8wuL2Mp79JZY5xSenelNaV]
spares: 3
limits: {cpus: 5}
backups: [{name: nightly, every: 24h, directory: /var/backups}]
