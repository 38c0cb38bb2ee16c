package firstboot_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/init/internal/firstboot"
)

const network = "version: 2\nethernets:\n  eth0:\n    addresses: [192.0.2.5/24]\n"

func userData(hostname string) string {
	return "#cloud-config\nhostname: " + hostname + "\nssh_authorized_keys: [" + configtest.Key(1) + "]\nberth:\n  clusters: [{name: web}]\n"
}

type files map[string]string

// A machine is a directory that is laid out like /sys, /proc and /dev, with disk images for devices.
type machine struct {
	t    *testing.T
	root string
	// online has the network of each call for it.
	online []*netconfig.Config
}

// newMachine has a boot disk that holds no file system, and a drive without a medium.
func newMachine(t *testing.T) *machine {
	m := &machine{t: t, root: t.TempDir()}
	m.write("dev/vda", string(make([]byte, 1<<20)))
	m.write("sys/class/block/vda/uevent", "DEVTYPE=disk\n")
	m.write("sys/class/block/sr1/uevent", "DEVTYPE=disk\n")
	return m
}

func (m *machine) write(name, text string) { configtest.SaveIn(m.t, m.root, name, text) }

func (m *machine) device(name string) string { return filepath.Join(m.root, "dev", name) }

// attach runs a script among content, to make the device "$0".
func (m *machine) attach(name, script string, content files) {
	dir := m.t.TempDir()
	for file, text := range content {
		configtest.SaveIn(m.t, dir, file, text)
	}
	configtest.Run(m.t, "sh", "-ec", `rm -f "$0"; cd "$1"; `+script, m.device(name), dir)
	m.write("sys/class/block/"+name+"/uevent", "DEVTYPE=disk\n")
}

func (m *machine) detach(name string) {
	configtest.Must(m.t, os.RemoveAll(filepath.Join(m.root, "sys/class/block", name)))
}

func (m *machine) iso(name, label string, content files) {
	m.attach(name, `genisoimage -quiet -J -r -o "$0" -V `+label+" .", content)
}

func (m *machine) fat(name, label string, content files) {
	script := `mkfs.vfat -C -n ` + label + ` "$0" 65536`
	if len(content) > 0 {
		script += `; mcopy -s -i "$0" * ::`
	}
	m.attach(name, script, content)
}

// seedPartition adds the partition of an image on disk.
func (m *machine) seedPartition(disk string, content files) {
	m.fat(disk+"6", "CIDATA", content)
	for _, dir := range []string{disk + "6", disk + "/" + disk + "6"} {
		m.write("sys/class/block/"+dir+"/uevent", "DEVTYPE=partition\nPARTNAME=berth-seed\n")
	}
}

func (m *machine) find() (*firstboot.Seed, error) {
	return firstboot.Find(firstboot.Host{Root: m.root, BootDisk: "vda"})
}

func (m *machine) read(ctx context.Context) (*firstboot.Data, error) {
	seed, err := m.find()
	if err != nil {
		return nil, err
	}
	return seed.Read(ctx, func(_ context.Context, network *netconfig.Config) error {
		m.online = append(m.online, network)
		return nil
	})
}

// want reads the seed, and checks which one it was.
func (m *machine) want(source, hostname string, warnings ...string) *firstboot.Data {
	m.t.Helper()
	data, err := m.read(m.t.Context())
	configtest.Must(m.t, err)
	if data.Source != source || data.Config.Hostname != hostname {
		m.t.Errorf("got %q from %s, want %q from %s", data.Config.Hostname, data.Source, hostname, source)
	}
	configtest.WantMessages(m.t, data.Warnings, warnings...)
	return data
}

func (m *machine) wantError(want string) {
	m.t.Helper()
	_, err := m.read(m.t.Context())
	configtest.WantError(m.t, err, want)
}

func wantAddress(t *testing.T, network *netconfig.Config, want string) {
	t.Helper()
	if network == nil || len(network.Links) != 1 || len(network.Links[0].Addresses) != 1 || network.Links[0].Addresses[0].String() != want {
		t.Errorf("got the network %+v, want one link with %s", network, want)
	}
}
