package firstboot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/internal/durable"
)

const (
	handedFile   = "handed.json"
	handedFormat = 1
)

// handed is the format of handedFile.
type handed struct {
	Format int `json:"format"`
	// Settings are those of the seed whose changes the daemon's configuration has.
	Settings settings `json:"settings"`
	// Sum is what sumFile held then. If that has another, the first release has handed a seed over since.
	Sum string `json:"sum"`
}

// HandOver brings what has changed in the seed since the last call into the daemon's configuration file, and leaves
// every other setting as `config apply` made it. dir is the one that Settle is given.
//
// The record is written last, so after a power cut the next boot makes the same changes again.
func HandOver(dir, file string, seed *Data) error {
	if err := handOver(dir, file, seed); err != nil {
		return fmt.Errorf("apply the seed's settings to the daemon's configuration: %w", err)
	}
	return nil
}

func handOver(dir, file string, seed *Data) error {
	last, err := lastHanded(dir, seed)
	if err != nil {
		return err
	}
	next := handed{Format: handedFormat, Sum: firstReleaseSum(seed.Settings)}
	if err := json.Unmarshal(seed.Settings, &next.Settings); err != nil {
		return err
	}
	if err := updateConfig(file, last.Settings, next.Settings); err != nil || reflect.DeepEqual(last, next) {
		return err
	}
	if err := writeFile(filepath.Join(dir, sumFile), []byte(next.Sum)); err != nil {
		return err
	}
	return writeJSON(filepath.Join(dir, handedFile), next)
}

// lastHanded returns the record, which it first brings up to date if the first release has run since it was written.
func lastHanded(dir string, seed *Data) (last handed, err error) {
	file := filepath.Join(dir, handedFile)
	text, errRecord := os.ReadFile(file)
	sum, errSum := os.ReadFile(filepath.Join(dir, sumFile))
	for _, err := range []error{errRecord, errSum} {
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return last, err
		}
	}
	_ = json.Unmarshal(text, &last) // without a record, all that the seed writes counts as changed
	if last.Format > handedFormat {
		return last, fmt.Errorf("%s has format %d and this Berth reads %d: boot the newer image", file, last.Format, handedFormat)
	}
	if last.Sum == string(sum) {
		return last, nil
	}
	last.Format, last.Sum = handedFormat, string(sum)
	if found := handedByFirstRelease(dir, last.Sum, seed); found != nil {
		last.Settings = found
	}
	return last, writeJSON(file, last)
}

func updateConfig(file string, before, after settings) error {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return writeJSON(file, after)
	} else if err != nil {
		return err
	}
	changed := len(changedKeys(before, after)) > 0
	var stored settings
	if json.Unmarshal(text, &stored) != nil {
		if !changed {
			return nil // the daemon says what is wrong with the file
		}
		return writeJSON(file, after)
	}
	current := withoutFirstDefaults(stored, before)
	if !changed && reflect.DeepEqual(current, stored) {
		return nil
	}
	// Settings that are valid apart may exclude each other. Then the seed's section replaces the applied one.
	for _, deep := range []bool{true, false} {
		merged := merge(current, before, after, deep)
		if text, err = json.MarshalIndent(merged, "", "  "); err == nil {
			_, err = config.Parse(text)
		}
		if err == nil {
			return writeFile(file, text)
		}
	}
	return fmt.Errorf("its changes conflict with what `config apply` has set, so none was made: apply a configuration that has them, "+
		"or set this in the seed too: %s: %w", filepath.Base(file), err)
}

func writeJSON(file string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return writeFile(file, text)
}

func writeFile(file string, text []byte) error {
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(file, text)
}
