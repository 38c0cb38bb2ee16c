package netconfig

import (
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

func bondOptions() []option {
	return []option{
		{names: "mode", words: "balance-rr active-backup balance-xor broadcast 802.3ad balance-tlb balance-alb"},
		{names: "miimon mii_monitor_interval", unit: time.Millisecond},
		{names: "updelay up_delay", unit: time.Millisecond},
		{names: "downdelay down_delay", unit: time.Millisecond},
		{names: "arp_interval", unit: time.Millisecond},
		{names: "lp_interval learn_packet_interval", unit: time.Second},
		{names: "lacp_rate", words: "slow fast"},
		{names: "xmit_hash_policy transmit_hash_policy", words: "layer2 layer3+4 layer2+3 encap2+3 encap3+4 vlan+srcmac"},
		{names: "ad_select", words: "stable bandwidth count"},
		{names: "arp_validate", words: "none active backup all"},
		{names: "arp_all_targets", words: "any all"},
		{names: "fail_over_mac fail_over_mac_policy", words: "none active follow"},
		{names: "primary_reselect primary_reselect_policy", words: "always better failure"},
		{names: "all_slaves_active all_members_active", words: "false true"},
		{names: "num_grat_arp num_unsol_na gratuitous_arp gratuitious_arp"}, //nolint:misspell // netplan takes both
		{names: "packets_per_slave packets_per_member"},
		{names: "min_links"},
		{names: "resend_igmp"},
	}
}

// bond reads the parameters of any format: mii-monitor-interval, bond-miimon and bond_miimon are one.
func (p *parser) bond(members []string, parameters *yamltree.Node) (*Bond, error) {
	bond := &Bond{Members: members}
	if parameters == nil {
		return bond, nil
	}
	if parameters.Kind != yamltree.Map {
		return nil, parameters.At.Errorf(`expected a bond's parameters in the form "key: value"`)
	}
	options := bondOptions()
	for _, entry := range parameters.Entries {
		key, shown := strings.TrimPrefix(strings.ReplaceAll(entry.Key, "-", "_"), "bond_"), yamltree.Join("", entry.Key)
		i := slices.IndexFunc(options, func(o option) bool { return o.has(key) })
		switch {
		case entry.Value.Kind == yamltree.Null:
		case i >= 0:
			if err := options[i].set(&bond.Options, entry.Value.Text); err != nil {
				return nil, entry.At.Errorf("%s: %w", shown, err)
			}
		case key == "primary":
			bond.Primary = entry.Value.Text
		case key == "arp_ip_target" || key == "arp_ip_targets":
			for _, item := range entry.Value.AsList() {
				for text := range strings.FieldsSeq(strings.ReplaceAll(item.Text, ",", " ")) {
					var target ip
					if err := target.UnmarshalText([]byte(text)); err != nil || !target.Is4() {
						return nil, item.At.Errorf("%s: %.48q is not an IPv4 address", shown, text)
					}
					bond.ARPTargets = append(bond.ARPTargets, target.Addr)
				}
			}
		default:
			p.warn(entry.At, "the bond parameter %s is ignored: Berth does not act on it", shown)
		}
	}
	return bond, nil
}
