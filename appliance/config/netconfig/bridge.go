package netconfig

import (
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

func bridgeOptions() []option {
	return []option{
		{names: "forward_delay fd", unit: time.Second},
		{names: "hello_time hello", unit: time.Second},
		{names: "max_age maxage", unit: time.Second},
		{names: "ageing_time aging_time ageing", unit: time.Second},
		{names: "priority bridgeprio"},
	}
}

// bridge reads the parameters of either version: forward-delay and bridge_fd are one. stp holds unless they set it.
func (p *parser) bridge(members []string, parameters *yamltree.Node, stp bool) (*Bridge, error) {
	bridge := &Bridge{Members: members}
	if parameters == nil {
		return bridge, nil
	}
	if parameters.Kind != yamltree.Map {
		return nil, parameters.At.Errorf(`expected a bridge's parameters in the form "key: value"`)
	}
	options, spanning := bridgeOptions(), flag(stp)
	for _, entry := range parameters.Entries {
		key, shown := strings.TrimPrefix(strings.ReplaceAll(entry.Key, "-", "_"), "bridge_"), yamltree.Join("", entry.Key)
		var err error
		switch i := slices.IndexFunc(options, func(o option) bool { return o.has(key) }); {
		case entry.Value.Kind == yamltree.Null:
		case i >= 0:
			err = options[i].set(&bridge.Options, entry.Value.Text)
		case key == "stp":
			err = spanning.UnmarshalText([]byte(entry.Value.Text))
		default:
			p.warn(entry.At, "the bridge parameter %s is ignored: Berth does not act on it", shown)
		}
		if err != nil {
			return nil, entry.At.Errorf("%s: %w", shown, err)
		}
	}
	bridge.STP = bool(spanning)
	return bridge, nil
}
