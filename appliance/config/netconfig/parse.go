package netconfig

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

const (
	maxSize  = 1 << 20
	maxLinks = 256
)

// Parse reads a network-config file. It returns a nil Config for one that asks for nothing, and a warning for
// each key that Berth will not act on.
func Parse(data []byte) (*Config, []string, error) {
	return parse(data, func(p *parser, root *yamltree.Node) error {
		if inner := root.Get("network"); inner.Kind != yamltree.Null {
			root = inner
		}
		switch version := root.Take("version"); {
		case root.Get("config").Text == "disabled":
			p.warn(root.At, "config: disabled leaves the default, which is DHCP on every card")
			return nil
		case version.Text == "1":
			return p.version1(root)
		// Netplan has only one version, and needs none.
		case version.Text == "2", version.Kind == yamltree.Null && slices.ContainsFunc(root.Entries, isSection):
			return p.version2(root)
		default:
			return version.At.Errorf(`expected "version: 1" or "version: 2"`)
		}
	})
}

// Is reports whether a file is meant as a network-config, and not as user data.
func Is(data []byte) bool {
	if len(data) > maxSize || bytes.Contains(data, []byte("#cloud-config")) {
		return false
	}
	root, err := yamltree.Parse(data, "")
	if err != nil {
		return false
	}
	if inner := root.Get("network"); inner.Kind != yamltree.Null {
		root = inner
	}
	return root.Get("version").Kind != yamltree.Null || root.Get("config").Kind != yamltree.Null || slices.ContainsFunc(root.Entries, isSection)
}

// IsOpenStack reports whether a file is meant as a network_data.json.
func IsOpenStack(data []byte) bool {
	var file struct{ Links, Networks []json.RawMessage }
	return json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &file) == nil && file.Links != nil
}

// A parser collects what one file says.
type parser struct {
	cfg      Config
	places   map[string]yamltree.Place // of links, by ID
	warnings []string
	// skipped has the links of kinds that Berth does not set up.
	skipped []skippedLink
}

type skippedLink struct {
	id, kind string
	at       yamltree.Place
}

func parse(data []byte, format func(*parser, *yamltree.Node) error) (*Config, []string, error) {
	if len(data) > maxSize {
		return nil, nil, fmt.Errorf("the network settings are larger than %d MiB", maxSize>>20)
	}
	root, err := yamltree.Parse(data, "")
	if err != nil || root.Kind == yamltree.Null {
		return nil, nil, err
	}
	p := parser{places: map[string]yamltree.Place{}}
	if err := format(&p, root); err != nil {
		return nil, nil, err
	}
	for _, step := range []func() error{p.addImplied, p.checkReachable, p.order} {
		if err := step(); err != nil {
			return nil, nil, err
		}
	}
	if len(p.cfg.Links)+len(p.cfg.Routes)+len(p.cfg.DNS.Servers)+len(p.cfg.DNS.Search) == 0 {
		return nil, p.warnings, nil
	}
	if len(p.cfg.Links) > 0 && !slices.ContainsFunc(p.cfg.Links, Link.hasAddress) {
		p.warn(yamltree.Place{}, "no link has an address or asks for one by DHCP, so only IPv6 autoconfiguration could let anybody manage the machine")
	}
	return &p.cfg, p.warnings, nil
}

func (p *parser) warn(at yamltree.Place, format string, args ...any) {
	if len(p.warnings) < 100 {
		p.warnings = append(p.warnings, at.Say(format, args...))
	}
}

// decode warns of unknown keys. A misspelt one is an error, since it would leave the machine out of reach.
func (p *parser) decode(node *yamltree.Node, into any, name string) error {
	var typo error
	decoder := yamltree.Decoder{Unknown: func(at yamltree.Place, setting, nearest string) {
		key := setting[strings.LastIndex(setting, ".")+1:]
		if _, edits := yamltree.Nearest(key, []string{nearest}); edits <= min(2, len(nearest)/4) {
			typo = cmp.Or(typo, at.Errorf("%s: unknown key; the nearest known key is %q", setting, nearest))
		}
		p.warn(at, "%s is ignored: Berth does not act on it", setting)
	}}
	err := decoder.Decode(node, into, name)
	return cmp.Or(err, typo)
}

func (p *parser) add(at yamltree.Place, link Link) error {
	if len(p.cfg.Links) == maxLinks {
		return at.Errorf("there are more than %d links", maxLinks)
	}
	if first, ok := p.places[link.ID]; ok {
		return at.Errorf("%.32q is already defined on line %d", link.ID, first.Line)
	}
	if err := link.check(); err != nil {
		return at.Errorf("%.32q: %w", link.ID, err)
	}
	if name := link.name(); name != "" && slices.ContainsFunc(p.cfg.Links, func(other Link) bool { return other.name() == name }) {
		return at.Errorf("two links are given the name %q: change one", name)
	}
	p.places[link.ID] = at
	p.cfg.Links = append(p.cfg.Links, link)
	return nil
}

// name returns the name that l gives to a link, if any.
func (l *Link) name() string {
	if l.IsCard() {
		return l.Rename
	}
	return l.ID
}

func (l *Link) check() error {
	name := l.name()
	_, nameErr := path.Match(l.Match.Name, "")
	_, driverErr := path.Match(l.Match.Driver, "")
	switch {
	case l.ID == "" || !yamltree.Printable(l.ID):
		return errors.New("a link needs a name")
	case len(name) > 15 || strings.ContainsAny(name, "/:% ") || slices.Contains([]string{".", "..", "lo", "all", "default"}, name):
		return fmt.Errorf("%.32q cannot name a link: use up to 15 letters, digits, dots and dashes", name)
	case strings.HasPrefix(name, ReservedPrefix):
		return fmt.Errorf("names that start with %q are Berth's own: choose another", ReservedPrefix)
	case nameErr != nil || driverErr != nil:
		return errors.New("the pattern under match is malformed: close each [ with ]")
	case l.MTU != 0 && (l.MTU < 68 || l.MTU > 65535):
		return errors.New("expected an mtu from 68 to 65535")
	case l.VLAN != nil && (l.VLAN.Tag < 0 || l.VLAN.Tag > 4094):
		return errors.New("expected a VLAN id from 0 to 4094")
	case l.Bond != nil && l.Bond.Primary != "" && !slices.Contains(l.Bond.Members, l.Bond.Primary):
		return fmt.Errorf("the primary %.32q is not one of the bond's interfaces", l.Bond.Primary)
	}
	return nil
}

// address reads one of the machine's own.
func (p *parser) address(at yamltree.Place, text, mask string) (netip.Prefix, error) {
	address, err := parsePrefix(text, mask)
	if errors.Is(err, errNoMask) {
		p.warn(at, "%s has no mask, and is taken as a /%s", address.Addr(), usualMask(text))
		return parsePrefix(address.Addr().String(), usualMask(text))
	}
	return address, err
}
