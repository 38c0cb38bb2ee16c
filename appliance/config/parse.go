package config

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/berth/berth/appliance/config/internal/userdata"
	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// MaxSize is the most that a configuration may hold, unpacked.
const MaxSize = userdata.MaxSize

const maxWarnings = 100

// Load reads and parses a configuration file, and follows its includes.
func Load(path string) (*Config, error) {
	cfg, _, err := load(path)
	return cfg, err
}

func load(path string) (*Config, []string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, fmt.Errorf("read the configuration: %w", err)
	}
	defer file.Close()
	data, err := readAll(file)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	reader := Reader{Fetch: func(address string) ([]byte, error) { return Fetch(context.Background(), address) }}
	cfg, warnings, err := reader.Read(data)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	return cfg, warnings, nil
}

// Parse reads a configuration, fills in the defaults and checks it. An error names the line at fault.
// It opens no file and no connection, so an include is an error.
func Parse(data []byte) (*Config, error) {
	cfg, _, err := Reader{}.Read(data)
	return cfg, err
}

// A Reader reads a plain configuration, or a cloud-config in any of cloud-init's forms.
type Reader struct {
	// Fetch gets what an #include names. If it is nil, an include is an error.
	Fetch func(address string) ([]byte, error)
	// MetaData is the seed's, if there is one.
	MetaData *MetaData
}

// Read is Parse that also returns a warning for each key and part that Berth will not act on.
func (r Reader) Read(data []byte) (*Config, []string, error) {
	in := reading{cfg: Default()}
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
		return nil, nil, err
	}
	if bare && !slices.ContainsFunc(root.Entries, func(entry yamltree.Entry) bool { return entry.Key == "berth" }) {
		err = in.plain(root)
	} else {
		err = in.cloudConfig(root)
	}
	if err != nil {
		return nil, nil, err
	}
	if r.MetaData != nil {
		in.metaData(r.MetaData)
	}
	return in.cfg, in.warnings, nil
}

// A reading is one Config in the making.
type reading struct {
	cfg      *Config
	warnings []string
	keys     map[string]bool // those in cfg, without their comments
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
	if err := decoder.Decode(node, in.cfg, ""); err != nil {
		return err
	}
	if fault := in.cfg.check(); fault != nil {
		return decoder.Fault(fault.path, fault.err)
	}
	return nil
}
