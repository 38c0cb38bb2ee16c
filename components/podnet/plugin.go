//go:build linux

package podnet

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/skel"
	cnitypes "github.com/containernetworking/cni/pkg/types"
	cni "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/netns"
)

// pluginName is the name under which Berth is a CNI plugin. It does what the ptp plugin does, but it waits for the pod's
// NetworkPolicies, and it does not turn on ip_forward.
const pluginName = "berth-cni"

// cniVersion is the newest that containerd 1.7 speaks.
const cniVersion = "1.0.0"

// CNIConfig returns the contents of the node's .conflist file. Pods' addresses are recorded in dir, which should
// not outlive a boot. The plugin for host ports runs nft.
func CNIConfig(o Options, dir string) []byte {
	quotedDir, _ := json.Marshal(dir) // a string always encodes
	return fmt.Appendf(nil, `{
  "cniVersion": %q,
  "name": "berth",
  "plugins": [
    {
      "type": %q, "mtu": %d, "agentDir": %[4]s,
      "ipam": {"type": "host-local", "dataDir": %[4]s, "ranges": [[{"subnet": %q, "gateway": %q}]], "routes": [{"dst": "0.0.0.0/0"}]}
    },
    {"type": "portmap", "backend": "nftables", "capabilities": {"portMappings": true}}
  ]
}
`, cniVersion, pluginName, o.MTU, quotedDir, o.Range, o.gateway())
}

// pluginConfig is what the plugin reads of its entry in CNIConfig.
type pluginConfig struct {
	MTU      int
	AgentDir string
	IPAM     *struct{ Type string }
}

// InstallPlugins fills a directory for containerd with links to this program and to the other plugins, which are in standard.
func InstallPlugins(dir, standard string) error {
	// Unlike the program's path, this link stays right when the file is replaced.
	targets := map[string]string{pluginName: fmt.Sprintf("/proc/%d/exe", os.Getpid())}
	for _, name := range []string{"host-local", "loopback", "portmap"} {
		targets[name] = filepath.Join(standard, name)
	}
	err := errors.Join(os.RemoveAll(dir), os.MkdirAll(dir, 0o700))
	for name, target := range targets {
		err = errors.Join(err, os.Symlink(target, filepath.Join(dir, name)))
	}
	if err != nil {
		return fmt.Errorf("install the CNI plugins: %w", err)
	}
	return nil
}

// RunPlugin returns unless this process was started as the CNI plugin.
func RunPlugin(args []string) {
	if len(args) == 0 || filepath.Base(args[0]) != pluginName {
		return
	}
	check := func(*skel.CmdArgs) error { return errors.New("CHECK is not supported") }
	skel.PluginMainFuncs(skel.CNIFuncs{Add: addPod, Del: removePod, Check: check}, version.PluginSupports(cniVersion), "Berth's CNI plugin")
	os.Exit(0)
}

// podArguments are what containerd passes in CNI_ARGS, and must have its names.
//
//nolint:revive,staticcheck // see above
type podArguments struct {
	cnitypes.CommonArgs
	K8S_POD_NAMESPACE, K8S_POD_NAME, K8S_POD_UID cnitypes.UnmarshallableString
}

func readPluginConfig(call *skel.CmdArgs) (config pluginConfig, err error) {
	if err := json.Unmarshal(call.StdinData, &config); err != nil {
		return config, fmt.Errorf("read the CNI configuration: %w", err)
	}
	if config.IPAM == nil {
		return config, errors.New("the CNI configuration has no ipam: restart the node's agent, which writes it")
	}
	return config, nil
}

// addPod leaves the cleaning up after a failure to removePod, which the runtime then calls.
func addPod(call *skel.CmdArgs) error {
	var pod podArguments
	config, err := readPluginConfig(call)
	if err := errors.Join(err, cnitypes.LoadArgs(call.Args, &pod)); err != nil {
		return err
	}
	result, err := allotAddress(config, call)
	if err != nil {
		return err
	}
	allotted := result.IPs[0]
	address, _ := netip.AddrFromSlice(allotted.Address.IP.To4())
	gateway, _ := netip.AddrFromSlice(allotted.Gateway.To4())
	bits, _ := allotted.Address.Mask.Size()
	request := admission{Namespace: string(pod.K8S_POD_NAMESPACE), Name: string(pod.K8S_POD_NAME), UID: types.UID(pod.K8S_POD_UID), Address: address}
	if err := request.request(config.AgentDir); err != nil {
		return err
	}
	forgetConnections(allotted.Address.IP)

	ns, err := netns.At(call.Netns)
	if err != nil {
		return err
	}
	defer ns.Close()
	id := sha256.Sum256([]byte(call.ContainerID))
	pair := vethPair{outer: fmt.Sprintf("%s%x", podLinkPrefix, id[:4]), inner: call.IfName, mtu: config.MTU, gateway: gateway, address: netip.PrefixFrom(address, bits)}
	if err := pair.connect(ns); err != nil {
		return err
	}
	result.Interfaces, allotted.Interface = []*cni.Interface{{Name: pair.outer}, {Name: pair.inner, Sandbox: call.Netns}}, cni.Int(1)
	return cnitypes.PrintResult(result, cniVersion)
}

func allotAddress(config pluginConfig, call *skel.CmdArgs) (*cni.Result, error) {
	answer, err := invoke.DelegateAdd(context.Background(), config.IPAM.Type, call.StdinData, nil)
	if err != nil {
		return nil, fmt.Errorf("allocate the pod's address: %w", err)
	}
	result, err := cni.GetResult(answer)
	if err == nil && len(result.IPs) != 1 {
		err = fmt.Errorf("%s allocated %d addresses instead of one", config.IPAM.Type, len(result.IPs))
	}
	return result, err
}

// forgetConnections ends those of the address's last pod, whose packets would pass every policy as answers.
func forgetConnections(address net.IP) {
	var filters []netlink.CustomConntrackFilter
	for _, side := range []netlink.ConntrackFilterType{netlink.ConntrackOrigSrcIP, netlink.ConntrackReplySrcIP} {
		filter := new(netlink.ConntrackFilter)
		_ = filter.AddIP(side, address) // it fails only for a side that was set before
		filters = append(filters, filter)
	}
	// A kernel without NF_CT_NETLINK lets them time out instead.
	_, _ = netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.FAMILY_V4, filters...)
}

// removePod takes the link away before it frees the address. It also removes the pods that the ptp plugin made.
func removePod(call *skel.CmdArgs) error {
	config, err := readPluginConfig(call)
	if err != nil {
		return err
	}
	ns, err := netns.At(call.Netns)
	if err == nil {
		defer ns.Close()
		err = ns.Do(func() error { return netns.RemoveLink(call.IfName) })
	}
	// After a reboot the path is missing, or is a plain file.
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EINVAL) {
		return err
	}
	return invoke.DelegateDel(context.Background(), config.IPAM.Type, call.StdinData, nil)
}
