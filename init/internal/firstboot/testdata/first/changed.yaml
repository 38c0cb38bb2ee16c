#cloud-config
hostname: pier
ssh_authorized_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIFHEK3uqeDmBx+5wneJFSZ8wuL2Mp79JZY5xSenelNaV, ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAC1h2aV+0PaShEAd3ATJKn1IAh6HUixtVpzc0osarCX]
berth:
  spares: 1
  limits: {cpus: 2}
  backups: []
  clusters: [{name: web}]
