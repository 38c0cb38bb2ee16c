//go:build linux

package hostalloc

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/netns"
)

func TestMake(t *testing.T) {
	dir, gone, host := t.TempDir(), map[string]bool{}, netns.Host{}
	claim := func(wanted Claim, want string) {
		t.Helper()
		got, err := Make(t.Context(), dir, wanted, host, func(c Claim) bool { return gone[c.StateDir] })
		if text := fmt.Sprintf("%x %s %s %v", got.FirstUser, got.Range, got.Ports, err); !strings.Contains(text, want) {
			t.Errorf("%+v gets %q, want %q", wanted, text, want)
		}
	}
	one, two := Claim{Appliance: "1", StateDir: "/one"}, Claim{Appliance: "2", StateDir: "/two"}
	claim(one, "70000000 10.100.0.0/16 20000-23999 <nil>")
	claim(two, "70010000 10.101.0.0/16 24000-24249 <nil>")
	claim(Claim{Appliance: "3", Range: netip.MustParsePrefix("10.101.8.0/24")}, "10.101.8.0/24 overlaps 10.101.0.0/16, which the Berth in /two has")
	claim(Claim{Appliance: "3", Ports: config.PortRange{First: 100, Last: 20000}}, "100-20000 overlaps 20000-23999")
	claim(Claim{Appliance: "2", StateDir: "/copy"}, "/copy is a copy of /two")

	gone["/one"] = true
	claim(two, "70010000 10.101.0.0/16 24000-24249 <nil>")
	claim(Claim{Appliance: "3", StateDir: "/three"}, "70000000 10.100.0.0/16 20000-23999 <nil>")

	host.Networks = []netns.HostNetwork{{Prefix: netip.MustParsePrefix("10.0.0.0/8"), Link: "vpn0"}}
	claim(two, "70010000 172.24.0.0/16 24000-24249 <nil>")

	const newer = `{"format": 2, "claims": {}}`
	path := filepath.Join(dir, "claims.json")
	if err := os.WriteFile(path, []byte(newer), 0o644); err != nil {
		t.Fatal(err)
	}
	claim(two, "format 2")
	if text, _ := os.ReadFile(path); string(text) != newer {
		t.Errorf("a newer file became %s", text)
	}
}
