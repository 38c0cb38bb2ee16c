//go:build linux

package qemu

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/berth/berth/internal/durable"
)

const (
	// format is that of a guest's record. A failed trial of an update does not put the records back,
	// so a later format must not be written until the update is kept.
	format = 2
	// settingsFormat is that of the saved network settings, and of the probe's verdict.
	settingsFormat = 1
)

// The files in a guest's directory.
const (
	recordFile  = "guest.json"
	diskFile    = "disk.qcow2"
	memoryFile  = "memory"
	consoleFile = "console.log"
	logFile     = "qemu.log"
	seedDir     = "seed"
)

// A record is what a later daemon needs to adopt a guest, or to start it again.
type record struct {
	Format int `json:"format"`
	// Status has no StartedAt until QEMU runs.
	Status Status `json:"status"`
	// Subnet picks the guest's subnet and its user id.
	Subnet int `json:"subnet"`
	// Boot is the boot of the host in which QEMU was last started.
	Boot string `json:"boot"`
	// Secret is the bearer token of root in the guest.
	Secret string `json:"secret"`
	// Image and Program are the sums of the guest's base files. Format 1 has neither, nor the fields below.
	Image       string      `json:"image,omitempty"`
	Program     string      `json:"program,omitempty"`
	Accelerator Accelerator `json:"accelerator,omitempty"`
	// Stopping is set before Berth presses the power button, and until the guest next boots.
	Stopping bool `json:"stopping,omitempty"`
	// Rebooted is set when Berth boots the guest again, and until the guest has reported its address again.
	Rebooted bool `json:"rebooted,omitempty"`
	// Reported is the guest's address as it gave it after Berth last booted it.
	Reported string `json:"reported,omitempty"`
}

type savedNetwork struct {
	Format  int     `json:"format"`
	Network Network `json:"network"`
}

// load leaves into as it is if there is no such file.
func load(path string, newest int, into any) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read a guest's record: %w", err)
	}
	var stamp struct{ Format int }
	if json.Unmarshal(text, &stamp) == nil && stamp.Format > newest {
		return fmt.Errorf("%s has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", path, stamp.Format, newest)
	}
	if err := json.Unmarshal(text, into); err != nil {
		return fmt.Errorf("%s is damaged (%w): restore it, or remove it, which makes Berth forget the guest or the settings in it", path, err)
	}
	return nil
}

func save(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		err = durable.WriteFile(path, text)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}
