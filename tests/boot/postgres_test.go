//go:build vm

package boot_test

import (
	"fmt"
	"testing"

	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/tests/internal/rig"
)

// The machine is flashed with a release that has the host's PostgreSQL, with libraries that the image lacks.
func TestUpdateOfPostgres(t *testing.T) {
	t.Parallel()
	m, s := newMachine(t, 21), story{t}
	host, err := programs.Postgres{}.Find(t.Context())
	rig.Check(t, err)
	kubernetes, impostors := brokenKubernetes()
	disk, _ := m.buildDisk(t, release{version: "old", describe: func(d *description) {
		if host.Major >= d.PostgreSQL {
			t.Fatalf("this test needs a Debian host whose PostgreSQL is earlier than %d, and found %d", d.PostgreSQL, host.Major)
		}
		d.PostgreSQL, d.Kubernetes = host.Major, []string{kubernetes}
	}, change: impostors + fmt.Sprintf(`; rm -r usr/{lib,share}/postgresql; cp -aL --parents /usr/lib/postgresql/%d/{bin,lib/*.so} /usr/share/postgresql/%[1]d .
		chmod -R a+rX usr/{lib,share}/postgresql
		for library in $(ldd usr/lib/postgresql/*/bin/{postgres,initdb,pg_ctl} | grep -o '/lib[^ :]* ' | sort -u); do [ -e "usr$library" ] || cp -L "$library" "usr$library"; done`, host.Major)})
	run("", "cp", "--sparse=always", disk, m.path("disk")).must(t)
	m.blank(t, "disk", "8G")
	m.serveDHCP(t)
	m.cidata(t, "seed", m.userData(t, "plain", "ntp: {enabled: false}\nberth:\n  spares: 0\n"))
	m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci"))
	m.awaitSSH(t)
	m.awaitDaemon(t)
	m.ssh("token create before").must(t)
	serves := func(t *testing.T, major int) {
		m.awaitDaemon(t)
		rig.Contains(t, m.ssh("token list").must(t), "before")
		rig.Contains(t, m.ssh("doctor").stdout, fmt.Sprintf("/usr/lib/postgresql/%d/bin", major))
	}

	var major int
	s.step("a trial that fails after the conversion goes back", func(t *testing.T) {
		m.update(t, m.build(t, release{version: "broken", describe: func(d *description) { major = d.PostgreSQL },
			change: `mv usr/bin/berth usr/bin/real; printf '#!/bin/sh\n[ "$1" = serve ] && exit 1\nexec /usr/bin/real "$@"\n' >usr/bin/berth; chmod +x usr/bin/berth; ln -sf ../bin/real usr/sbin/init`}), "")
		rig.Contains(t, m.awaitUndone(t, "broken"), "the daemon cannot start", "the data is as it was")
		serves(t, host.Major)
	})
	s.step("one that is kept has the data", func(t *testing.T) {
		m.update(t, m.build(t, release{version: "next"}), "")
		m.expect(t, "Update +The update to next was kept")
		serves(t, major)
		m.ssh("system rollback").mustFail(t, fmt.Sprintf("it has PostgreSQL %d", host.Major))
	})
}
