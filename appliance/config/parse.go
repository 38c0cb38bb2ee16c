package config

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/berth/berth/appliance/config/internal/userdata"
	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// MaxSize is the most that a configuration may hold, unpacked.
const MaxSize = userdata.MaxSize

const (
	maxWarnings    = 100
	includeTimeout = time.Minute
)

// Load reads and parses a configuration file, and follows its includes.
func Load(path string) (*Config, error) {
	doc, err := LoadDocument(path)
	return doc.Config, err
}

// LoadDocument is Load that keeps the warnings, and which settings were written.
func LoadDocument(path string) (Document, error) {
	data, err := readFile(path)
	if err != nil {
		return Document{}, err
	}
	return loadDocument(path, data)
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	defer file.Close()
	data, err := readAll(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, nil
}

func loadDocument(path string, data []byte) (Document, error) {
	ctx, cancel := context.WithTimeout(context.Background(), includeTimeout)
	defer cancel()
	doc, err := Reader{Fetch: func(address string) ([]byte, error) {
		data, err := Fetch(ctx, address)
		if err != nil && ctx.Err() != nil {
			err = fmt.Errorf("all includes together may take %v: %w", includeTimeout, err)
		}
		return data, err
	}}.ReadDocument(data)
	if err != nil {
		return Document{}, fmt.Errorf("%s: %w", path, err)
	}
	return doc, nil
}

// Parse reads a configuration, fills in the defaults and checks it. An error names the line at fault.
// It opens no file and no connection, so an include is an error.
func Parse(data []byte) (*Config, error) {
	cfg, _, err := Reader{}.Read(data)
	return cfg, err
}

// A Reader reads a plain configuration, or a cloud-config in any of cloud-init's forms.
type Reader struct {
	// Fetch gets what an #include or a file's source names. If it is nil, those are errors.
	Fetch func(address string) ([]byte, error)
	// MetaData is the seed's, if there is one.
	MetaData *MetaData
	// SkipUnknown passes over keys that this release does not know, for reading what a later one stored.
	SkipUnknown bool
}

// Read is Parse that also returns a warning for each key and part that Berth will not act on.
func (r Reader) Read(data []byte) (*Config, []string, error) {
	doc, err := r.ReadDocument(data)
	return doc.Config, doc.Warnings, err
}

// ReadDocument is Read that also keeps which settings were written.
func (r Reader) ReadDocument(data []byte) (Document, error) {
	in := reading{cfg: Default(), keys: map[string]bool{}, files: Files{}, fetch: r.Fetch, skipUnknown: r.SkipUnknown}
	root, bare, err := userdata.Unpack(data, userdata.Options{
		Fetch: r.Fetch,
		Warn:  in.warn,
		Variables: func() map[string]any {
			if r.MetaData == nil {
				in.warn("the template was rendered with an example instance-id and host name, since there is no meta-data here")
				return (&MetaData{InstanceID: "iid-example", Hostname: "example"}).variables()
			}
			return r.MetaData.variables()
		},
	})
	if err != nil {
		return Document{}, err
	}
	plain := bare && !slices.ContainsFunc(root.Entries, func(entry yamltree.Entry) bool { return entry.Key == "berth" })
	if plain {
		err = in.plain(root)
	} else {
		err = in.cloudConfig(root)
	}
	if err != nil {
		return Document{}, err
	}
	if r.MetaData != nil {
		in.metaData(r.MetaData)
	}
	return Document{Config: in.cfg, Files: in.files, Warnings: in.warnings, schema: in.written, seed: !plain}, nil
}

// A reading is one Config in the making.
type reading struct {
	cfg         *Config
	warnings    []string
	keys        map[string]bool // those in cfg, without their comments
	written     *yamltree.Node  // the mapping that schema was given
	files       Files
	fetch       func(address string) ([]byte, error)
	skipUnknown bool
}

func (in *reading) warn(message string) {
	switch {
	case len(in.warnings) < maxWarnings:
		in.warnings = append(in.warnings, message)
	case len(in.warnings) == maxWarnings:
		in.warnings = append(in.warnings, "further warnings are left out")
	}
}

// plain reads a file in which the schema's keys and the machine's stand together, and no other may.
func (in *reading) plain(root *yamltree.Node) error {
	machine := &yamltree.Node{Kind: yamltree.Map}
	for _, entry := range slices.Clone(root.Entries) {
		if slices.Contains(yamltree.Keys[Machine](), entry.Key) {
			root.Take(entry.Key)
			machine.Entries = append(machine.Entries, entry)
		}
	}
	if err := in.schema(root); err != nil {
		if slices.ContainsFunc(root.Entries, func(entry yamltree.Entry) bool {
			_, distance := yamltree.Nearest(entry.Key, yamltree.Keys[Config]())
			return distance > typoDistance
		}) {
			return fmt.Errorf(`%w (a cloud-config needs "#cloud-config" as its first line)`, err)
		}
		return err
	}
	return in.cloudConfig(machine)
}

// schema decodes and checks the schema's own mapping.
func (in *reading) schema(node *yamltree.Node) error {
	for _, entry := range node.Entries {
		if slices.Contains(yamltree.Keys[Machine](), entry.Key) {
			return entry.At.Errorf(`%q belongs beside "berth:", not under it: remove its indentation`, entry.Key)
		}
	}
	var decoder yamltree.Decoder
	if in.written = node; in.skipUnknown {
		decoder.Unknown = func(yamltree.Place, string, string) {}
	}
	if err := decoder.Decode(node, in.cfg, ""); err != nil {
		return err
	}
	return in.cfg.check(&decoder)
}
