//go:build vm

package boot_test

import (
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestTwoImagesFormAGroup(t *testing.T) {
	machines := []*machine{newMachine(t, 19), newMachine(t, 20)}
	rig.Check(t, os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	database, err := net.Listen("tcp", machines[0].address(1)+":0")
	rig.Check(t, err)
	defer database.Close()
	rig.NewHost(t).Serve("").SharePostgres(database)

	for i, m := range machines {
		m.serveDHCP(t)
		m.flash(t, "disk")
		m.cidata(t, "seed", m.userData(t, fmt.Sprint("rack-", i), fmt.Sprintf(`ntp: {enabled: false}
write_files: [{path: /etc/berth/vault.key, content: %s}]
berth:
  spares: 0
  postgres: {url: "postgres://hired:secret@%s/postgres?sslmode=disable"}
  vault: {keyFile: /etc/berth/vault.key}
  publicNames: [%s, %s]
  group: {name: rack, address: %s}
%s`, strings.Repeat("5e", 32), database.Addr(), machines[0].address(10), machines[1].address(10), m.address(10), slowStart)))
		m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci"))
		m.awaitSSH(t)
		m.awaitDaemon(t)
		if i == 0 {
			m.ssh("cluster create demo").must(t)
			m.kubectl(t, m.kubeconfig(t, "demo"), "create", "secret", "generic", "kept", "--from-literal=word=sealed")
		}
	}
	first, second := machines[0], machines[1]
	rig.Contains(t, second.ssh("status").stdout, first.address(10), second.address(10))

	first.cutPower()
	kubeconfig := run("", "sed", "s|//"+first.address(10)+"|//"+second.address(10)+"|", first.path("demo.kubeconfig")).must(t)
	rig.Contains(t, second.kubectl(t, second.write(t, "demo.kubeconfig", kubeconfig), "get", "secret", "kept", "-o", "go-template={{base64decode .data.word}}"), "sealed")
}
