package hostnet

import (
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config/netconfig"
)

// A bridge has the settings that the library's lacks.
type bridge struct {
	netlink.Bridge
	stp     bool
	options map[string]int
}

func newBridge(attrs netlink.LinkAttrs, settings *netconfig.Bridge) *bridge {
	return &bridge{Bridge: netlink.Bridge{LinkAttrs: attrs}, stp: settings.STP, options: settings.Options}
}

// add makes the link, with all its settings or not at all.
func (b *bridge) add() error {
	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(b.Name)))
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated(b.Type()))
	data := info.AddRtAttr(nl.IFLA_INFO_DATA, nil)
	const ticksPerSecond = 100
	for name, attribute := range map[string]int{
		"forward_delay": unix.IFLA_BR_FORWARD_DELAY, "hello_time": unix.IFLA_BR_HELLO_TIME, "max_age": unix.IFLA_BR_MAX_AGE, "ageing_time": unix.IFLA_BR_AGEING_TIME,
	} {
		if seconds, set := b.options[name]; set {
			data.AddRtAttr(attribute, nl.Uint32Attr(uint32(seconds*ticksPerSecond)))
		}
	}
	if priority, set := b.options["priority"]; set {
		data.AddRtAttr(unix.IFLA_BR_PRIORITY, nl.Uint16Attr(uint16(priority)))
	}
	if b.stp {
		data.AddRtAttr(unix.IFLA_BR_STP_STATE, nl.Uint32Attr(1))
	}
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
