package firstboot

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/seedfs"
)

// The files of a NoCloud seed and of a ConfigDrive.
const (
	userData      = seedfs.UserData
	metaData      = seedfs.MetaData
	networkConfig = seedfs.NetworkConfig
	vendorData    = "vendor-data"

	driveUserData    = "openstack/latest/user_data"
	driveMetaData    = "openstack/latest/meta_data.json"
	driveNetworkData = "openstack/latest/network_data.json"
)

// The kinds of disk, in order of precedence.
const (
	noCloudDisk = iota
	configDrive
	ownPartition
)

// A candidate is a disk that says it holds a seed.
type candidate struct {
	kind int
	seed *Seed
	err  error
}

// bestDisk returns the seed of the first kind of disk that is not empty. If that one is damaged, a lesser one,
// which is likely older, is not taken in its place.
func (h Host) bestDisk() (*Seed, error) {
	devices, err := os.ReadDir(filepath.Join(h.Root, "sys/class/block"))
	if err != nil {
		return nil, fmt.Errorf("list the disks: %w", err)
	}
	var found []candidate
	for _, device := range devices {
		if c, ok := h.probe(device.Name()); ok {
			found = append(found, c)
		}
	}
	if len(found) == 0 {
		return nil, ErrNoSeed
	}
	slices.SortStableFunc(found, func(a, b candidate) int { return a.kind - b.kind })
	best := found[0]
	if best.err != nil {
		return nil, fmt.Errorf("%s: %w", best.seed.Source, best.err)
	}
	for _, other := range found[1:] {
		best.seed.warnings = append(best.seed.warnings, fmt.Sprintf("%s is ignored: %s comes first", other.seed.Source, best.seed.Source))
	}
	return best.seed, nil
}

func (h Host) probe(name string) (c candidate, ok bool) {
	uevent, _ := os.ReadFile(filepath.Join(h.Root, "sys/class/block", name, "uevent"))
	own := slices.Contains(strings.Split(string(uevent), "\n"), "PARTNAME="+seedfs.Partition)
	if own && h.BootDisk != "" {
		if _, err := os.Stat(filepath.Join(h.Root, "sys/class/block", h.BootDisk, name)); err != nil {
			return c, false // the stick that this machine was installed from, say
		}
	}
	// A drive without a medium does not open.
	disk, err := os.Open(filepath.Join(h.Root, "dev", name))
	if err != nil {
		return c, false
	}
	defer disk.Close()
	size, err := disk.Seek(0, io.SeekEnd)
	if err != nil {
		return c, false
	}
	volume, err := seedfs.Open(disk, size)
	if err != nil {
		return c, false
	}
	c.seed = &Seed{Device: "/dev/" + name}
	switch {
	case own:
		c.kind, c.seed.Source = ownPartition, "the seed partition "+c.seed.Device
	case volume.Label == seedfs.Label:
		c.kind, c.seed.Source = noCloudDisk, "the cidata disk "+c.seed.Device
	case volume.Label == "CONFIG-2":
		c.kind, c.seed.Source = configDrive, "the ConfigDrive "+c.seed.Device
	default:
		return c, false
	}
	c.seed.files, c.err = readFiles(volume)
	return c, c.err != nil || len(c.seed.files) > 0
}

// readFiles takes both layouts from any disk, since an installed machine has its ConfigDrive in its seed partition.
func readFiles(volume *seedfs.Volume) (map[string][]byte, error) {
	names, err := volume.List(".")
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for _, name := range []string{userData, metaData, networkConfig, vendorData, driveUserData, driveMetaData, driveNetworkData, seedfs.Sums, seedfs.Signature} {
		data, err := volume.ReadFile(name, config.MaxSize)
		switch {
		case err == nil:
			files[name] = data
		case errors.Is(err, fs.ErrNotExist) && strings.HasPrefix(name, seedfs.Sums):
			continue
		case errors.Is(err, fs.ErrNotExist):
			err = misnamed(names, name)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	return files, nil
}

// misnamed finds a missing file under the name that an editor or a plain ISO gave it: user-data.txt, USER_DAT.
func misnamed(names []string, want string) error {
	plain := strings.NewReplacer("-", "", "_", "")
	for _, name := range names {
		stem, extension, _ := strings.Cut(strings.ToLower(name), ".")
		cut := stem == strings.ReplaceAll(want, "-", "_")[:8]
		if (cut || plain.Replace(stem) == plain.Replace(want)) && slices.Contains([]string{"txt", "yaml", "yml"}, cmp.Or(extension, "txt")) {
			return fmt.Errorf("the file is named %q: name it exactly %s, and make an ISO with Joliet or Rock Ridge", name, want)
		}
	}
	return nil
}
