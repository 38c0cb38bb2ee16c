package firstboot

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/internal/retry"
	"github.com/berth/berth/internal/sleep"
)

// A reading is one Data in the making.
type reading struct {
	seed    *Seed
	files   map[string][]byte
	data    Data
	fetcher fetcher
	// included has the checksum of each #include.
	included []string
}

func (r *reading) warn(file string, warnings ...string) {
	for _, warning := range warnings {
		r.data.Warnings = append(r.data.Warnings, file+": "+warning)
	}
}

func (r *reading) read(ctx context.Context) error {
	r.files = maps.Clone(r.seed.files)
	meta, err := r.metaData()
	if err != nil {
		return err
	}
	if err := r.network(); err != nil {
		return err
	}
	boot := r.seed.boot
	if boot.url() == "" {
		boot.seedFrom = meta.SeedFrom
	}
	if r.fetcher.network = r.data.Network; boot.url() != "" {
		r.data.Warnings = nil // the network is read again
		if err := r.download(ctx, boot); err != nil {
			return err
		}
		if meta, err = r.metaData(); err != nil {
			return err
		}
		if err := r.network(); err != nil {
			return err
		}
	}
	r.data.Warnings = append(r.data.Warnings, r.seed.warnings...)
	if err := r.userData(ctx, meta); err != nil || r.seed.Trusted == nil {
		return err
	}
	return r.authorize(ctx, boot)
}

func (r *reading) userData(ctx context.Context, meta *config.MetaData) error {
	text, ok := r.files[userData]
	if !ok {
		text = r.files[driveUserData]
	}
	// Keys alone make a machine that can be managed. Less than that must not replace a good configuration.
	if len(bytes.TrimSpace(text)) == 0 && len(meta.Keys) == 0 {
		return errors.New("user-data is missing or empty: add a #cloud-config with ssh_authorized_keys")
	}
	reader := config.Reader{MetaData: meta, Fetch: func(address string) ([]byte, error) {
		data, err := r.fetcher.get(ctx, address)
		r.included = append(r.included, digest(data))
		return data, err
	}}
	doc, err := reader.ReadDocument(text)
	if err == nil {
		r.data.Settings, err = json.Marshal(doc)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", userData, err)
	}
	r.data.Config, r.data.Files = doc.Config, doc.Files
	r.warn(userData, doc.Warnings...)
	if len(bytes.TrimSpace(r.files[vendorData])) > 0 {
		r.warn(vendorData, "it is ignored: move what matters to user-data")
	}
	return nil
}

// download replaces the disk's files with those at the URL.
func (r *reading) download(ctx context.Context, boot bootOptions) (err error) {
	if boot.seedFrom == "" {
		r.files[userData], err = r.fetcher.get(ctx, boot.dmi.Replace(boot.cloudConfigURL))
		return err
	}
	for _, name := range []string{userData, metaData, networkConfig} {
		data, err := r.fetcher.get(ctx, fileURL(boot.dmi.Replace(boot.seedFrom), name))
		switch {
		case err == nil:
			r.files[name] = data
		case name != userData && errors.Is(err, fs.ErrNotExist):
		case name != userData && errors.Is(err, fs.ErrPermission):
			// Object stores answer so for a file that they do not have.
			r.warn(name, "it is treated as missing: "+err.Error())
		default:
			return err
		}
	}
	return nil
}

func (r *reading) metaData() (*config.MetaData, error) {
	name, parse := metaData, config.ParseMetaData
	if r.files[metaData] == nil && r.files[driveMetaData] != nil {
		name, parse = driveMetaData, parseDriveMetaData
	}
	meta, err := parse(r.files[name])
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	meta.Hostname = cmp.Or(r.seed.boot.hostname, meta.Hostname)
	meta.InstanceID = cmp.Or(r.seed.boot.instanceID, meta.InstanceID, "nocloud")
	return meta, nil
}

func parseDriveMetaData(data []byte) (*config.MetaData, error) {
	var file struct {
		UUID       string            `json:"uuid"`
		Hostname   string            `json:"hostname"`
		Name       string            `json:"name"`
		PublicKeys map[string]string `json:"public_keys"`
		Keys       []struct {
			Type string `json:"type"`
			Data string `json:"data"`
		} `json:"keys"`
	}
	meta := &config.MetaData{Platform: "configdrive"}
	if err := cmp.Or(json.Unmarshal(data, &file), json.Unmarshal(data, &meta.Values)); err != nil {
		return nil, fmt.Errorf("it is not OpenStack's JSON: %w", err)
	}
	meta.InstanceID, meta.Hostname = file.UUID, cmp.Or(file.Hostname, file.Name)
	meta.Keys = slices.Sorted(maps.Values(file.PublicKeys))
	for _, key := range file.Keys {
		if key.Type == "ssh" {
			meta.Keys = append(meta.Keys, key.Data)
		}
	}
	return meta, nil
}

func (r *reading) network() (err error) {
	name, parse := networkConfig, netconfig.Parse
	if r.files[networkConfig] == nil {
		name, parse = driveNetworkData, netconfig.ParseOpenStack
	}
	text := r.files[name]
	if written := r.seed.boot.network; written != "" && written != "disabled" {
		name, parse = "network-config on the kernel's command line", netconfig.Parse
		if text, err = decodeArgument(written); err != nil {
			return fmt.Errorf("%s: expected base64, of gzip or plain text: %w", name, err)
		}
	}
	network, warnings, err := parse(text)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	r.data.Network = network
	r.warn(name, warnings...)
	return nil
}

// decodeArgument needs no limit, as the command line is a few KiB at most.
func decodeArgument(written string) ([]byte, error) {
	data, err := base64.StdEncoding.DecodeString(written)
	if err != nil {
		return nil, err
	}
	if packed, err := gzip.NewReader(bytes.NewReader(data)); err == nil {
		return io.ReadAll(packed)
	}
	return data, nil
}

// A fetcher brings the network up when it is first needed.
type fetcher struct {
	online  Online
	network *netconfig.Config
	// webOnly keeps a seed that is not yet trusted from reading the machine's files, which an error might quote.
	webOnly bool
}

func (f *fetcher) get(ctx context.Context, address string) ([]byte, error) {
	web := strings.HasPrefix(strings.ToLower(address), "http")
	if f.webOnly && !web {
		return nil, errors.New("on a machine with encrypted data, a seed may name only http and https URLs")
	}
	if online := f.online; online != nil && web {
		f.online = nil
		if err := online(ctx, f.network); err != nil {
			return nil, fmt.Errorf("a URL needs the network: %w", err)
		}
	}
	var last error
	for delays := (retry.Policy{First: 250 * time.Millisecond, Max: 5 * time.Second}).Backoff(); ; {
		data, err := config.Fetch(ctx, address)
		if !errors.Is(err, config.ErrUnavailable) {
			return data, err
		}
		// An attempt that the deadline cut short says less than the one before.
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if !sleep.For(ctx, delays.NextBackOff()) {
			return nil, last
		}
	}
}
