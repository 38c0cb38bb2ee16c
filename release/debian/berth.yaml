# Berth's configuration. /usr/share/doc/berth/configuration.md has every key.
# After a change: berth config check /etc/berth/berth.yaml && systemctl reload berth

# publicNames: [berth.example.org]
# clusters:
#   - name: web
