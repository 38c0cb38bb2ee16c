//go:build linux && vm

package nodes

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// makeForeign runs between the bidder's boot hook and the user data. It takes Berth's files away, loads only modules that
// other bidders' kernels have built in, and then lets no other load.
const makeForeign = `#!/bin/sh -e
! mountpoint -q /usr/local/bin/berth || umount /usr/local/bin/berth
rm -rf /usr/local/bin/berth /etc/berth/link.json /etc/berth/berth.sha256 /usr/lib/berth
modprobe -a veth tun overlay fuse loop nft_ct nft_nat nft_chain_nat nft_masq nft_reject_inet nft_reject_ipv4 nft_fib_inet nft_compat \
	xt_tcpudp xt_mark xt_comment xt_statistic xt_recent xt_conntrack xt_addrtype xt_nat xt_MASQUERADE ipt_REJECT
echo 1 >/proc/sys/kernel/modules_disabled
`

// isForeign prints each thing that a guest has and should lack, and then the word foreign.
const isForeign = `ls -d /usr/local/bin/berth /etc/berth/link.json /usr/lib/berth 2>/dev/null
grep -E '^CONFIG_(NFT_NUMGEN|NETFILTER_NETLINK_QUEUE|NF_CT_NETLINK|NETFILTER_XT_MATCH_SCTP|BLK_DEV_NBD|WIREGUARD)=y' /boot/config-*
grep -E '^(nft_numgen|nfnetlink_queue|nf_conntrack_netlink|xt_sctp|nbd|wireguard) ' /proc/modules
ls /boot/config-* >/dev/null && grep -q 1 /proc/sys/kernel/modules_disabled && echo foreign`

// serveForeignMarket starts a local market whose guests are like those of other implementations' bidders. Its requester has only
// an iroh endpoint, so a guest gets its secrets and its programs through dumbpipe.
func serveForeignMarket(t *testing.T) *rig.Host {
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	net.StartIrohRelay()
	const modules = "cloud_init_modules: [scripts_per_boot, bootcmd, write_files, set_hostname, users_groups, ssh]\ncloud_final_modules: [scripts_user]\n"
	// Stock dumbpipe cannot listen at a test's relay.
	h.WithChangedImage(h.StandInEdits() + fmt.Sprintf(`cd /etc/cloud/cloud.cfg.d
write %q 99-foreign.cfg
mkdir /var/lib/cloud
mkdir /var/lib/cloud/scripts
mkdir /var/lib/cloud/scripts/per-boot
cd /var/lib/cloud/scripts/per-boot
write %q foreign
set_inode_field foreign mode 0100755
`, h.File(modules), h.File(makeForeign)))
	// Without a grant, a guest knows the appliance only by its public address, which the fence of its own bidder would close.
	h.Serve(fmt.Sprintf("{links: {addresses: [11.0.1.2]}, network: {allow: [11.0.1.2/32]}, nodes: {smallest: {cpus: 2}}, market: {dumbpipe: %q}}", h.StandIn()))
	h.ShowGuests()
	h.Admin().Kubectl("create", "-f", h.File(`{apiVersion: socialweb.computer/v1alpha1, kind: MarketNetwork, metadata: {name: local},
		spec: {apps: [{name: bidder, kind: MarketBidder}, {name: requester, kind: MarketRequester, endpoint: {iroh: true}}]}}`))
	h.Berth("market", "up", "--wait")
	return h
}

func TestVMOfAnotherBidderIsHeld(t *testing.T) {
	h := serveForeignMarket(t)
	if address := h.Rent("plain").Contract.VMAddress; !strings.HasPrefix(address, "iroh://endpoint") {
		t.Errorf("the guest's address is %q", address)
	}
	h.InGuest("plain", isForeign, "foreign")
}

func TestVMOfAnotherBidderIsANode(t *testing.T) {
	h := serveForeignMarket(t)
	c := cluster{h.Create("web")}
	h.Berth("cluster", "load-image", "web", h.ProbeImage(image))
	h.Berth("cluster", "scale", "web", "--min-nodes", "1")
	claim := c.awaitBooted("")
	// Under emulation, the agent's download, those of its programs and their start may each need a Patience.
	c.AwaitClaim("linked", func(now api.NodeClaim) bool { return now.Status.LinkUp })
	c.AwaitClaim("Running", func(now api.NodeClaim) bool { return now.Phase() == api.ClaimRunning })
	node := c.AwaitNode(claim.Name)
	if !strings.HasPrefix(node.Status.FQDN, "iroh://endpoint") {
		t.Errorf("the node's address is %q", node.Status.FQDN)
	}
	t.Log("Services have several backends, and policies hold")
	c.checkServicesAndPolicies(node.Name, node.Name)

	t.Log("a volume keeps its data from one pod to the next")
	const mounts = "volumeMounts: [{name: data, mountPath: /data}, {name: guest, mountPath: /guest}]"
	const volumes = "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: guest, hostPath: {path: /}}]"
	c.ApplyFlow(volumeClaim("data", "64Mi", ""), pod("writer", mounts, volumes))
	c.AwaitPod("writer", nil)
	c.Kubectl(inPod("writer", "write", "/data/note", "kept")...)
	c.Kubectl("delete", "pod", "writer")
	c.ApplyFlow(pod("reader", mounts, volumes))
	c.AwaitPod("reader", nil)
	c.AwaitKubectl("kept", inPod("reader", "read", "/data/note")...)
	c.awaitVolume("data", "attached", func(v api.ClusterVolume) bool { return v.Node == node.Name })

	if got := c.Kubectl(inPod("reader", "chroot", "/guest", "/bin/sh", "-c", isForeign)...); strings.TrimSpace(got) != "foreign" {
		t.Errorf("the node has:\n%s", got)
	}
	if warning := c.AwaitNode(node.Name).Status.Warning; warning != "" {
		t.Errorf("the node warns: %s", warning)
	}
}
