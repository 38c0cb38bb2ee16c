package firstboot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
)

const (
	storeFile   = "last-good.json"
	storeFormat = 1
)

var errNewerFormat = errors.New("the last good configuration is in a newer format")

// stored is the format of storeFile.
type stored struct {
	Format  int               `json:"format"`
	Source  string            `json:"source"`
	Config  json.RawMessage   `json:"config"`
	Network *netconfig.Config `json:"network,omitempty"`
	Files   config.Files      `json:"files,omitempty"`
	// AsWritten says that Config has no defaults. The first release reads such a file too, and never sets this.
	AsWritten bool `json:"asWritten,omitempty"`
}

// Outcome is what the machine runs with.
type Outcome struct {
	// Data is the seed's, or else the last good one, or else the defaults.
	Data
	// Changed means that the seed was good, and is the first or differs from the last good one.
	Changed bool
	// Problem is one message for the console, or empty.
	Problem string
}

// Settle takes the result of Find and Read. It keeps good data in dir, and falls back on that after an error.
// A seed that was taken away from a configured machine is no problem.
func Settle(dir string, data *Data, readErr error) Outcome {
	if readErr == nil {
		changed, err := save(dir, data)
		outcome := Outcome{Data: *data, Changed: changed}
		if err != nil {
			outcome.Problem = fmt.Sprintf("The configuration is in use, but could not be kept for the next boot: %v.", err)
		}
		return outcome
	}
	last, err := LastGood(dir)
	switch {
	case err == nil && errors.Is(readErr, ErrNoSeed):
		return Outcome{Data: *last}
	case err == nil:
		return Outcome{Data: *last, Problem: fmt.Sprintf("The last good configuration is in use, because the new one is not usable: %v.", readErr)}
	case !errors.Is(err, fs.ErrNotExist):
		readErr = fmt.Errorf("%w; and %w", readErr, err)
	}
	return Outcome{
		Data:    Data{Source: "the defaults", Config: config.Default()},
		Problem: fmt.Sprintf("This machine is not configured: %v.", readErr),
	}
}

// LastGood returns what Settle last kept in dir, or an error that wraps fs.ErrNotExist.
func LastGood(dir string) (*Data, error) {
	text, err := os.ReadFile(filepath.Join(dir, storeFile))
	if err != nil {
		return nil, fmt.Errorf("read the last good configuration: %w", err)
	}
	var kept stored
	err = json.Unmarshal(text, &kept)
	if kept.Format > storeFormat {
		return nil, fmt.Errorf("%w, %d, and this Berth reads %d: boot the newer image", errNewerFormat, kept.Format, storeFormat)
	}
	if err == nil && (kept.Format != storeFormat || len(kept.Config) == 0) {
		err = errors.New("it has no format or no settings")
	}
	var doc config.Document
	if err == nil {
		// After a rollback, a key that a later release has added would otherwise cost the machine its configuration, and
		// one with encrypted data the only record of who may log in.
		doc, err = config.Reader{SkipUnknown: true}.ReadDocument(kept.Config)
	}
	data := &Data{Source: kept.Source, Config: doc.Config, Network: kept.Network, Files: kept.Files}
	if err == nil {
		data.Settings, err = json.Marshal(doc)
	}
	if err != nil {
		return nil, fmt.Errorf("the last good configuration is damaged: %w", err)
	}
	if !kept.AsWritten {
		data.whole = kept.Config
	}
	return data, nil
}

// save compares what the data means, so neither a new comment nor another source is a change.
func save(dir string, data *Data) (changed bool, err error) {
	text, err := encode(data.Source, data)
	if err != nil {
		return true, err
	}
	if last, err := LastGood(dir); errors.Is(err, errNewerFormat) {
		return true, err
	} else if err == nil {
		if before, err := encode(data.Source, last); err == nil && bytes.Equal(before, text) {
			return false, nil
		}
		// Only the file that is about to be replaced says which seed the first release handed over.
		if last.whole != nil {
			if _, err := lastHanded(dir, data); err != nil {
				return true, err
			}
		}
	}
	// The seed may be pulled out next.
	return true, writeFile(filepath.Join(dir, storeFile), text)
}

func encode(source string, data *Data) ([]byte, error) {
	return json.MarshalIndent(stored{Format: storeFormat, Source: source, Config: data.Settings, Network: data.Network, Files: data.Files, AsWritten: true}, "", "  ")
}
