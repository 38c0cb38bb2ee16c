package firstboot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/init/internal/signature"
)

// authorize passes data that means the same as the trusted data, or whose every source one of its keys signed.
func (r *reading) authorize(ctx context.Context, boot bootOptions) error {
	trusted := r.seed.Trusted
	if same, err := sameSeed(trusted, r.data); same || err != nil {
		return err
	}
	const wayOut = "run `berth image seed --sign` with a key that can log in now"
	unsigned := r.checkSigned(ctx, boot, trusted.Config.SSHAuthorizedKeys)
	if unsigned == nil {
		return nil
	}
	earlier := withoutNewParts(r.data)
	if same, err := sameSeed(trusted, earlier); same && err == nil {
		r.data = earlier
		r.warn(userData, "the data is encrypted, so write_files and DHCPv6 wait for the operator's signature: "+wayOut)
		return nil
	}
	return fmt.Errorf("the data is encrypted, so a changed seed needs the operator's signature, but %w: %s", unsigned, wayOut)
}

// withoutNewParts leaves out what earlier releases ignored. Nothing shows whether a seed had those when it was trusted.
func withoutNewParts(data Data) Data {
	if data.Files = nil; data.Network != nil {
		network := *data.Network
		network.Links, data.Network = slices.Clone(network.Links), &network
		for i := range network.Links {
			network.Links[i].DHCP6 = nil
		}
	}
	return data
}

// sameSeed compares what two seeds write, so that a release with other defaults asks for no signature.
func sameSeed(trusted *Data, read Data) (bool, error) {
	kept := *trusted
	if kept.whole != nil {
		whole, complete := asFirstRelease(read.Settings)
		if !complete {
			return false, nil
		}
		kept.Settings, read.Settings = kept.whole, whole
	}
	before, errBefore := encode("", &kept)
	now, errNow := encode("", &read)
	return bytes.Equal(before, now), errors.Join(errBefore, errNow)
}

func (r *reading) checkSigned(ctx context.Context, boot bootOptions, keys []string) (err error) {
	sums, signed := r.files[seedfs.Sums], r.files[seedfs.Signature]
	if boot.seedFrom != "" {
		base := boot.dmi.Replace(boot.seedFrom)
		if sums, err = r.fetcher.get(ctx, fileURL(base, seedfs.Sums)); err == nil {
			signed, err = r.fetcher.get(ctx, fileURL(base, seedfs.Signature))
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if len(sums) == 0 || len(signed) == 0 {
		return errors.New("it has none")
	}
	if err := signature.Verify(sums, signed, seedfs.Namespace, keys); err != nil {
		return err
	}
	if boot.hostname != "" || boot.instanceID != "" || boot.network != "" {
		return errors.New("h=, i= and network-config= from SMBIOS or the kernel's command line cannot be signed")
	}

	listed := parseSums(sums)
	read := slices.Clone(r.included)
	for _, name := range slices.Sorted(maps.Keys(r.files)) {
		if name == seedfs.Sums || name == seedfs.Signature {
			continue
		}
		if read = append(read, digest(r.files[name])); listed[name] != digest(r.files[name]) {
			return fmt.Errorf("%s is not the one that was signed", name)
		}
	}
	for _, sum := range r.included {
		if !slices.Contains(slices.Collect(maps.Values(listed)), sum) {
			return errors.New("an #include is not the one that was signed")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		if !slices.Contains(read, listed[name]) {
			return fmt.Errorf("%.80q was signed with it and is missing", name)
		}
	}
	return nil
}

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// parseSums returns the checksums in sha256sum's output, by name.
func parseSums(text []byte) map[string]string {
	listed := map[string]string{}
	for _, line := range regexp.MustCompile(`(?m)^\x{FEFF}?([[:xdigit:]]{64}) +\*?(?:\./)?(.*?)\r?$`).FindAllSubmatch(text, -1) {
		listed[string(line[2])] = strings.ToLower(string(line[1]))
	}
	return listed
}
