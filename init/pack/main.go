//go:build linux

// Pack is the image build's tool. image/build.sh and image/image.mk run it:
//
//	pack release VERSION POSTGRESQL KUBERNETES   prints the description of the source in the current directory
//	pack update DISK RELEASE KEY OUTPUT          makes an update file of a disk image, signed with an SSH key
//	pack openbao CACHE                           fetches OpenBao's release into a cache, and prints its path
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"

	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/init/internal/disk"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/updatefile"
)

func main() {
	err := errors.New("expected `release VERSION POSTGRESQL KUBERNETES`, `update DISK RELEASE KEY OUTPUT` or `openbao CACHE`")
	switch args := os.Args[1:]; {
	case len(args) == 4 && args[0] == "release":
		err = describe(args[1], args[2], args[3])
	case len(args) == 5 && args[0] == "update":
		err = pack(args[1], args[2], args[3], args[4])
	case len(args) == 2 && args[0] == "openbao":
		var path string
		if path, err = programs.Cache(args[1]).FetchOpenBao(context.Background(), programs.OpenBaoArchive("amd64"), nil); err == nil {
			fmt.Println(path)
		}
	}
	if log.SetFlags(0); err != nil {
		log.Fatal("pack: ", err)
	}
}

func describe(version, postgresql, kubernetes string) (err error) {
	r := release.Release{Version: version, Architecture: "amd64", Kubernetes: []string{kubernetes}}
	if r.PostgreSQL, err = strconv.Atoi(postgresql); err != nil {
		return fmt.Errorf("read PostgreSQL's major version: %w", err)
	}
	if r.Formats, err = formats(os.DirFS(".")); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(r)
}

func pack(image, releaseFile, key, output string) error {
	r, err := release.Load(releaseFile)
	if err != nil {
		return err
	}
	d, err := disk.OpenReadOnly(image)
	if err != nil {
		return err
	}
	defer d.Close()
	esp, root, err := d.Built()
	if err != nil {
		return err
	}
	hash := strings.ToLower(strings.ReplaceAll(root.UUID+root.TreeUUID, "-", ""))
	volume, err := seedfs.Open(esp, esp.Size())
	if err != nil {
		return fmt.Errorf("open the boot partition of %s: %w", image, err)
	}
	kernel, err := volume.ReadFile("EFI/Linux/berth-"+hash+".efi", esp.Size())
	if err != nil {
		return fmt.Errorf("read the kernel image of %s: %w", image, err)
	}
	file, err := renameio.NewPendingFile(output, renameio.WithPermissions(0o644))
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // the error that matters is returned
	parts := updatefile.Parts{Kernel: io.NewSectionReader(bytes.NewReader(kernel), 0, int64(len(kernel))), Root: root.Data, Verity: root.Tree}
	err = updatefile.Write(file, r, hash, parts, func(manifest []byte) ([]byte, error) {
		// OpenSSH's own program also signs with an agent, a passphrase or a hardware key.
		sign := exec.Command("ssh-keygen", "-q", "-Y", "sign", "-n", updatefile.Namespace, "-f", key)
		sign.Stdin, sign.Stderr = bytes.NewReader(manifest), os.Stderr
		return sign.Output()
	})
	if err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
