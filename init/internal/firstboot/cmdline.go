package firstboot

import (
	"cmp"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/internal/fsutil"
)

// bootOptions are what the kernel's command line and the SMBIOS serial number say.
type bootOptions struct {
	source         string // of the URL
	seedFrom       string
	cloudConfigURL string
	hostname       string
	instanceID     string
	network        string // base64
	dmi            *strings.Replacer
}

func (o bootOptions) url() string { return cmp.Or(o.seedFrom, o.cloudConfigURL) }

func (h Host) bootOptions() bootOptions {
	cmdline, _ := os.ReadFile(filepath.Join(h.Root, "proc/cmdline"))
	options := bootOptions{dmi: h.dmiVariables()}
	options.parse(h.dmi("product_serial"), "the URL in SMBIOS")
	options.parse(string(cmdline), "the URL on the kernel's command line")
	return options
}

// parse reads words such as ds=nocloud;s=URL;h=NAME, over those that it read before.
func (o *bootOptions) parse(line, source string) {
	var seedFrom, cloudConfigURL string
	// Boot loaders need the semicolons quoted, and some pass the quotes on.
	for word := range strings.FieldsSeq(strings.NewReplacer(`"`, "", "'", "", `\;`, ";").Replace(line)) {
		key, value, _ := strings.Cut(word, "=")
		switch key {
		case "cloud-config-url":
			cloudConfigURL = value
		case "network-config":
			o.network = value
		case "ds":
			fields := strings.Split(value, ";")
			if name := strings.ToLower(fields[0]); name != "nocloud" && name != "nocloud-net" {
				continue
			}
			for _, field := range fields[1:] {
				switch key, value, _ := strings.Cut(field, "="); key {
				case "s", "seedfrom":
					seedFrom = value
				case "h", "local-hostname":
					o.hostname = value
				case "i", "instance-id":
					o.instanceID = value
				}
			}
		}
	}
	if seedFrom != "" || cloudConfigURL != "" {
		o.source, o.seedFrom, o.cloudConfigURL = source, seedFrom, cloudConfigURL
	}
}

// dmi may be empty: a machine need not have SMBIOS, or any one of its fields.
func (h Host) dmi(file string) string { return fsutil.Attribute(h.Root, "sys/class/dmi/id", file) }

// dmiVariables expands __dmi.system-uuid__ and its kin in a URL.
func (h Host) dmiVariables() *strings.Replacer {
	var pairs []string
	for variable, file := range map[string]string{
		"baseboard-asset-tag": "board_asset_tag", "baseboard-manufacturer": "board_vendor", "baseboard-product-name": "board_name",
		"baseboard-serial-number": "board_serial", "baseboard-version": "board_version",
		"bios-release-date": "bios_date", "bios-vendor": "bios_vendor", "bios-version": "bios_version",
		"chassis-asset-tag": "chassis_asset_tag", "chassis-manufacturer": "chassis_vendor",
		"chassis-serial-number": "chassis_serial", "chassis-version": "chassis_version",
		"system-manufacturer": "sys_vendor", "system-product-name": "product_name", "system-serial-number": "product_serial",
		"system-uuid": "product_uuid", "system-version": "product_version",
	} {
		pairs = append(pairs, "__dmi."+variable+"__", url.PathEscape(h.dmi(file)))
	}
	return strings.NewReplacer(pairs...)
}

// fileURL returns where a seed's file is: in place of %s, or else below base and before its query.
func fileURL(base, name string) string {
	if strings.Contains(base, "%s") {
		return strings.ReplaceAll(base, "%s", name)
	}
	folder, query, hasQuery := strings.Cut(base, "?")
	if address := strings.TrimSuffix(folder, "/") + "/" + name; !hasQuery {
		return address
	} else if !strings.HasSuffix(query, "=") {
		return address + "?" + query
	}
	return base + name
}
