#cloud-config
hostname: pier
ssh_authorized_keys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIFHEK3uqeDmBx+5wneJFSZ8wuL2Mp79JZY5xSenelNaV]
berth:
  spares: 3
  limits: {cpus: 2}
  backups: []
  clusters: [{name: web}]
