package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/guestssh"
	"github.com/berth/berth/components/atproto/market"
)

const maxUserData = 64 << 10

// vms are the commands about contracts.
type vms struct {
	*app
	requester string
}

func (a *app) vmCommand() *cobra.Command {
	v := &vms{app: a}
	cmd := group("vm", "Rent VMs on the compute market", v.rent(), v.list(), v.ssh(), v.release())
	cmd.PersistentFlags().StringVar(&v.requester, "requester", "", "the requester's `name` or namespace/name, if there are several")
	return cmd
}

func (v *vms) chosen(namespace, name string) bool {
	return v.requester == "" || v.requester == name || v.requester == namespace+"/"+name
}

func (v *vms) contracts(cmd *cobra.Command) (*client.Client, api.ComputeContractList, error) {
	var list api.ComputeContractList
	daemon, err := v.connect(cmd)
	if err == nil {
		err = daemon.List(cmd.Context(), &list)
	}
	list.Items = slices.DeleteFunc(list.Items, func(c api.ComputeContract) bool { return !v.chosen(c.Namespace, c.Spec.Requester) })
	return daemon, list, err
}

// find returns the contract of a name or, without one, the only one that has not ended.
func (v *vms) find(cmd *cobra.Command, name string) (*client.Client, *api.ComputeContract, error) {
	daemon, list, err := v.contracts(cmd)
	found := slices.DeleteFunc(list.Items, func(c api.ComputeContract) bool { return c.Name != name && (name != "" || c.Status.Phase.Finished()) })
	switch {
	case err != nil:
		return nil, nil, err
	case len(found) == 1:
		return daemon, &found[0], nil
	case name == "":
		return nil, nil, fmt.Errorf("there are %d VMs: name one that `berth vm list` shows", len(found))
	case len(found) == 0:
		return nil, nil, fmt.Errorf("there is no VM %.80q: `berth vm list` shows them", name)
	}
	return nil, nil, fmt.Errorf("several requesters have a VM %s: choose one with --requester", name)
}

func (v *vms) owner(ctx context.Context, daemon *client.Client) (*api.MarketRequester, error) {
	var list api.MarketRequesterList
	if err := daemon.List(ctx, &list); err != nil {
		return nil, err
	}
	// A gateway's requesters rent for its tenants.
	list.Items = slices.DeleteFunc(list.Items, func(r api.MarketRequester) bool { return r.Labels[api.GatewayLabel] != "" })
	var names []string
	for _, r := range list.Items {
		names = append(names, r.Namespace+"/"+r.Name)
	}
	found := slices.DeleteFunc(list.Items, func(r api.MarketRequester) bool { return !v.chosen(r.Namespace, r.Name) })
	switch {
	case len(names) == 0:
		return nil, errors.New("there is no account to rent with: " + noMarket)
	case len(found) != 1:
		return nil, fmt.Errorf("choose one of these with --requester: %s", strings.Join(names, ", "))
	}
	return &found[0], nil
}

// rental holds the flags of `vm rent`.
type rental struct {
	spec                              api.ComputeContractSpec
	userData                          string
	keys, secrets                     []string
	lifetime, bidTimeout, bootTimeout duration
}

func (v *vms) rent() *cobra.Command {
	r := rental{bidTimeout: duration(5 * time.Minute), bootTimeout: duration(10 * time.Minute)}
	flags := new(waitFlags)
	cmd := command("rent [NAME]", "Rent a VM, and show each step until it can be logged in to")
	f := cmd.Flags()
	f.Int64Var(&r.spec.CPUs, "cpus", 1, "the number of vCPUs")
	f.StringVar(&r.spec.Memory, "memory", "1G", "the memory's `size`")
	f.StringVar(&r.spec.Disk, "disk", "10G", "the disk's `size`")
	f.StringVar(&r.userData, "user-data", "", "a #cloud-config `file`, which is published for anyone to read")
	f.StringArrayVar(&r.keys, "ssh-key", nil, "a `file` of public keys for root, beside the key that Berth keeps for the VM")
	f.StringArrayVar(&r.secrets, "secret", nil, "`PATH=FILE`: the guest fetches FILE's text, which is not published, to PATH")
	f.StringArrayVar(&r.spec.BidderDIDs, "bidder", nil, "a bidder's `DID` to ask, beside those that are found")
	f.StringVar(&r.spec.Policy, "policy", "", "whose bids are taken, in place of the requester's own `policy`")
	f.Var(&r.lifetime, "lifetime", "how long the VM lasts; 0 is the bidder's own term, at most 24h")
	f.Var(&r.bidTimeout, "bid-timeout", "how long to ask for bids")
	f.Var(&r.bootTimeout, "boot-timeout", "how long the guest may take to boot")
	f.BoolVar(&flags.wait, "wait", true, "wait until the VM is Held")
	f.Var(&flags.timeout, "timeout", "how long to wait; 0 is without end")
	return withBody(cmd, func(args []string) error {
		name := append(args, "vm-"+strings.ToLower(rand.Text()[:6]))[0]
		secrets, err := r.read(cmd)
		if err := cmp.Or(api.CheckContractName(name), err); err != nil {
			return err
		}
		daemon, err := v.connect(cmd)
		if err != nil {
			return err
		}
		owner, err := v.owner(cmd.Context(), daemon)
		if err != nil {
			return err
		}
		c := &api.ComputeContract{ObjectMeta: metav1.ObjectMeta{Namespace: owner.Namespace, Name: name}, Spec: r.spec}
		key, err := daemon.PrepareContract(cmd.Context(), c, secrets)
		if err != nil {
			return err
		}
		c.Spec.Requester, c.Spec.SSHAuthorizedKeys = owner.Name, append(c.Spec.SSHAuthorizedKeys, key.Public)
		if err := daemon.Create(cmd.Context(), c); err != nil {
			return err
		}
		if !flags.wait {
			return say(cmd, "VM %s is requested", name)
		}
		if err := followContract(cmd, daemon, flags, c, held); err != nil {
			return err
		}
		return say(cmd, "VM %s is Held: log in with `berth vm ssh %[1]s`", name)
	})
}

// read checks the flags, and fills in the spec from the files that they name.
func (r *rental) read(cmd *cobra.Command) (secrets api.ContractSecrets, err error) {
	for flag, size := range map[string]*string{"--memory": &r.spec.Memory, "--disk": &r.spec.Disk} {
		mebibytes, err := market.ParseSize(*size)
		if err == nil && (mebibytes < 1 || mebibytes > 1e8) {
			err = fmt.Errorf("no VM has %s", *size)
		}
		if *size = fmt.Sprint(mebibytes, "M"); err != nil {
			return secrets, fmt.Errorf("%s: %w", flag, err)
		}
	}
	if r.spec.CPUs < 1 {
		return secrets, errors.New("--cpus: a VM has at least 1")
	}
	r.spec.BidTimeoutSec, r.spec.VMReadyTimeoutSec = int64(time.Duration(r.bidTimeout).Seconds()), int64(time.Duration(r.bootTimeout).Seconds())
	if r.lifetime > 0 {
		r.spec.ExpiresAt = new(metav1.NewTime(time.Now().Add(time.Duration(r.lifetime))))
	}
	if r.userData != "" {
		text, err := readText(cmd, r.userData, maxUserData)
		if r.spec.UserData = string(text); err != nil {
			return secrets, fmt.Errorf("--user-data: %w", err)
		}
	}
	for _, path := range r.keys {
		text, err := readText(cmd, path, maxUserData)
		for more := err == nil; more; more = err == nil && strings.TrimSpace(string(text)) != "" {
			var key ssh.PublicKey
			if key, _, _, text, err = ssh.ParseAuthorizedKey(text); err != nil {
				err = fmt.Errorf("%s holds something that is not a public key: name a file like ~/.ssh/id_ed25519.pub", path)
			} else {
				r.spec.SSHAuthorizedKeys = append(r.spec.SSHAuthorizedKeys, guestssh.Line(key))
			}
		}
		if err != nil {
			return secrets, fmt.Errorf("--ssh-key: %w", err)
		}
	}
	for _, pair := range r.secrets {
		path, file, ok := strings.Cut(pair, "=")
		if !ok {
			return secrets, errors.New("--secret: write the path in the guest and a local file, like /etc/app/token=token.txt")
		}
		value, err := readBytes(cmd, file, api.MaxSecretBytes)
		if err == nil && !utf8.Valid(value) {
			err = fmt.Errorf("%s is not text in UTF-8: encode it with base64", file)
		}
		if secrets.Files = append(secrets.Files, api.SecretFile{Path: path, Value: string(value)}); err != nil {
			return secrets, fmt.Errorf("--secret: %w", err)
		}
	}
	r.spec.Secrets = len(secrets.Files) > 0
	return secrets, secrets.Check()
}

func held(name string, now *api.ComputeContract) (bool, error) {
	switch {
	case now == nil:
		return false, fmt.Errorf("VM %s was released", name)
	case now.Status.Phase.Finished():
		return false, fmt.Errorf("VM %s is %s: %s; `berth vm release %[1]s` frees the name", name, now.Status.Phase, printable(now.Status.Message))
	}
	return now.Status.Phase == api.ContractHeld, nil
}

// followContract shows a contract's steps until done says so. done gets nil once the contract is gone.
func followContract(cmd *cobra.Command, daemon *client.Client, flags *waitFlags, c *api.ComputeContract, done func(string, *api.ComputeContract) (bool, error)) error {
	shown, reasons := map[string]bool{"": true}, map[string]string{}
	return follow(cmd, daemon, flags, c, func(now *api.ComputeContract) (string, bool, error) {
		over, err := done(c.Name, now)
		if now == nil {
			return "", over, err
		}
		// Steps may pass between two looks, and their records still show them.
		deal := now.Status.Contract
		step := cmp.Or(now.Status.Message, "waiting for the daemon to act")
		if now.DeletionTimestamp != nil || now.Spec.Release {
			return step, over, err
		}
		for _, record := range [][2]string{{"request", deal.RFP.URI}, {"bid", deal.Bid.URI}, {"accept", deal.Accept.URI}, {"receipt", deal.Receipt.URI}} {
			if !shown[record[1]] {
				shown[record[1]] = true
				cmd.PrintErrf("%-8s %s\n", record[0], printable(record[1]))
			}
		}
		if bids := now.Status.Bids; len(bids) > 0 && deal.Bid.URI == "" {
			showReasons(cmd, bids, reasons)
			// The rest of the message repeats those lines.
			if strings.Contains(step, bids[0].Bidder+": ") {
				step, _, _ = strings.Cut(step, ": ")
			}
		}
		return step, over, err
	})
}

// showReasons prints what stands in the way of each bidder, unless shown has that already.
func showReasons(cmd *cobra.Command, bids []api.Bid, shown map[string]string) {
	for _, bid := range bids {
		if bid.Refused != shown[bid.Bidder] && bid.Refused != "" && bid.Reason != api.BidAsking {
			shown[bid.Bidder] = bid.Refused
			cmd.PrintErrf("%-8s %s\n", "bidder", printable(bid.Bidder+": "+bid.Refused))
		}
	}
}

func (v *vms) list() *cobra.Command {
	cmd := command("list", "List the rented VMs")
	output := addOutput(cmd)
	return withBody(cmd, func([]string) error {
		_, list, err := v.contracts(cmd)
		if err != nil {
			return err
		}
		t := table{{"NAME", "PHASE", "CPUS", "MEMORY", "AGE", "MESSAGE"}}
		for _, c := range list.Items {
			t.add(c.Name, string(cmp.Or(c.Status.Phase, api.ContractPending)), fmt.Sprint(c.Spec.CPUs), c.Spec.Memory, age(c.CreationTimestamp.Time), c.Status.Message)
		}
		return output.print(cmd, list, t)
	})
}

func (v *vms) release() *cobra.Command {
	cmd := command("release NAME", "Give a VM back, which destroys it and its disk")
	flags := addWait(cmd, "the bidder has destroyed it")
	yes := addConsent(cmd)
	cmd.Flags().Lookup("wait").DefValue, flags.wait = "true", true
	return withBody(cmd, func(args []string) error {
		if err := api.CheckContractName(args[0]); err != nil {
			return err
		}
		daemon, c, err := v.find(cmd, args[0])
		if err != nil {
			return err
		}
		if _, err := yes.toRelease(cmd, daemon, func(claim *api.NodeClaim) bool {
			return claim.Status.Infra.Contract == c.Name && claim.Status.Infra.Requester.Namespace == c.Namespace
		}); err != nil {
			return err
		}
		var end api.ComputeContractStatus
		if flags.wait && !c.Status.Phase.Finished() {
			if end, err = settle(cmd, daemon, flags, c); err != nil {
				return err
			}
		}
		if err := deleteObject(cmd.Context(), daemon, c); err != nil {
			return err
		}
		if !flags.wait {
			return say(cmd, "VM %s is being released", c.Name)
		}
		if err := followContract(cmd, daemon, flags, c, func(_ string, now *api.ComputeContract) (bool, error) { return now == nil, nil }); err != nil {
			return err
		}
		if end.Contract.Receipt.URI != "" && end.Contract.Termination == nil {
			return fmt.Errorf("VM %s is given up (%s), but its bidder has not reported the guest's end: it may run until its contract expires", c.Name, printable(end.Message))
		}
		return say(cmd, "VM %s is released", c.Name)
	})
}

// settle ends a contract and keeps its object, since a deleted one goes before its last status can be read.
func settle(cmd *cobra.Command, daemon *client.Client, flags *waitFlags, c *api.ComputeContract) (end api.ComputeContractStatus, err error) {
	before := c.DeepCopy()
	c.Spec.Release = true
	if err := daemon.Patch(cmd.Context(), c, objects.MergeFrom(before)); err != nil {
		return end, err
	}
	err = followContract(cmd, daemon, flags, c, func(_ string, now *api.ComputeContract) (bool, error) {
		if now != nil && now.Status.Phase.Finished() {
			end = now.Status
		}
		return now == nil || now.Status.Phase.Finished(), nil
	})
	return end, err
}
