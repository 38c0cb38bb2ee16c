//go:build vm

package boot_test

import (
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

// serveTime answers with a time that is off by what it returns, and not at all while that is nil.
func (m *machine) serveTime(t testing.TB) *atomic.Pointer[time.Duration] {
	conn, err := net.ListenPacket("udp4", m.address(1)+":123")
	rig.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	off := new(atomic.Pointer[time.Duration])
	go func() {
		for packet := make([]byte, 48); ; {
			_, from, err := conn.ReadFrom(packet)
			if err != nil {
				return
			} else if off.Load() == nil {
				continue
			}
			// RFC 5905: version 4 as a server of stratum 1, the client's own stamp, and seconds since 1900.
			answer, now := append([]byte{0x24, 1}, make([]byte, 46)...), uint64(time.Now().Add(*off.Load()).Unix()+2208988800)<<32
			copy(answer[24:], packet[40:])
			for _, at := range []int{16, 32, 40} {
				binary.BigEndian.PutUint64(answer[at:], now)
			}
			_, _ = conn.WriteTo(answer, from) // the machine asks again
		}
	}()
	return off
}

func TestFaultClockJumps(t *testing.T) {
	m, s := newMachine(t, 9), story{t}
	m.serveDHCP(t)
	off := m.serveTime(t)
	m.flash(t, "disk")
	m.cidata(t, "seed", m.userData(t, "ahead", fmt.Sprintf("ntp: {servers: [%s]}\nberth:\n%s", m.address(1), slowStart)))
	var demo, members string
	// works needs the front, the apiserver and the controller-manager, each with its certificates.
	works := func(t *testing.T, name string) {
		m.kubectl(t, demo, "apply", "-f", m.write(t, name, `{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "`+name+`"}}`))
		m.kubectl(t, demo, "get", "serviceaccount", "default", "--namespace", name)
		now := m.kubectl(t, m.path("admin.kubeconfig"), "get", "cluster", "demo", "-o", "jsonpath={.status.members[0].pid}")
		if members != "" && now != members {
			t.Errorf("the apiserver was process %s, and is %s", members, now)
		}
		members = now
	}
	awaitAlert := func(t *testing.T, wanted bool) {
		m.eventually(t, 5*time.Second, func() error {
			if status := m.ssh("status"); status.code != 0 || strings.Contains(status.stdout, "the clock has jumped") != wanted {
				return fmt.Errorf("the status is %+v", status)
			}
			return nil
		})
	}

	s.step("a cluster has a few hours to live", func(t *testing.T) {
		m.powerOn(t, m.drive("disk", "virtio-blk-pci"), m.drive("seed", "virtio-blk-pci"))
		m.awaitSSH(t)
		m.awaitDaemon(t)
		m.ssh("cluster create demo --delete-after 6h").must(t)
		m.identify(t, "demo")
		demo = m.write(t, "lasting.kubeconfig", m.ssh("cluster kubeconfig demo --ttl 0").must(t))
		works(t, "before")
	})
	s.step("ten years ahead", func(t *testing.T) {
		off.Store(new(10 * 365 * 24 * time.Hour))
		awaitAlert(t, true)
		works(t, "ahead")
		m.ssh("system restart-daemon --kill").must(t)
		works(t, "after-a-crash")
		awaitAlert(t, true)
	})
	s.step("and back", func(t *testing.T) {
		off.Store(new(time.Duration))
		awaitAlert(t, false)
		works(t, "back")
		m.kubectl(t, m.kubeconfig(t, "demo"), "get", "namespace", "before")
	})
}
