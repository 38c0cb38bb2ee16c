//go:build linux

package update

import (
	"bytes"
	"crypto/x509"
	"debug/pe"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/foxboron/go-uefi/authenticode"
	"github.com/foxboron/go-uefi/efi/signature"

	"github.com/berth/berth/init/internal/esp"
	"github.com/berth/berth/init/internal/verity"
)

// checkSigner refuses a kernel image that Secure Boot would, since firmware may then stop at its menu. The firmware
// starts what is signed like the running image, or by a certificate in its database.
func (u *Updater) checkSigner(dir esp.Dir, kernel io.ReaderAt) error {
	own, _, err := dir.Entries(u.hash())
	if err != nil || !u.SecureBoot {
		return err
	}
	running, err := os.Open(own.Path)
	if err != nil {
		return err
	}
	defer running.Close()
	_, trusted := signers(running)
	if !signedBy(kernel, append(trusted, u.firmwareSigners()...)) {
		return errors.New("Secure Boot is on, and would not start its kernel image: build it with this machine's SECURE_BOOT_KEY")
	}
	return nil
}

// checkedRoot returns the hash of an entry's root. Whoever has had the disk could have written both, so under Secure Boot
// the hash must be in a kernel image that the firmware would start.
func (u *Updater) checkedRoot(entry esp.Entry) (verity.RootHash, error) {
	hash, err := verity.ParseRootHash(entry.Hash)
	if err != nil || !u.SecureBoot {
		return hash, err
	}
	kernel, err := os.ReadFile(entry.Path)
	if err != nil {
		return hash, err
	}
	if !signedBy(bytes.NewReader(kernel), u.firmwareSigners()) {
		return hash, errors.New("Secure Boot would not start the other kernel image")
	}
	var commandLine []byte
	image, err := pe.NewFile(bytes.NewReader(kernel))
	if err == nil && image.Section(".cmdline") != nil {
		commandLine, err = image.Section(".cmdline").Data()
	}
	if err == nil && !bytes.Contains(commandLine, []byte("roothash="+entry.Hash)) {
		err = errors.New("the other kernel image is for another root than its name says")
	}
	return hash, err
}

// firmwareSigners leaves out what the library cannot read of the firmware's database.
func (u *Updater) firmwareSigners() (certificates []*x509.Certificate) {
	lists, _ := signature.ReadSignatureDatabase(bytes.NewReader(u.Signers))
	for _, list := range lists {
		for _, entry := range list.Signatures {
			if certificate, err := x509.ParseCertificate(entry.Data); err == nil {
				certificates = append(certificates, certificate)
			}
		}
	}
	return certificates
}

func signedBy(program io.ReaderAt, trusted []*x509.Certificate) bool {
	image, named := signers(program)
	for _, certificate := range named {
		if !slices.ContainsFunc(trusted, certificate.Equal) {
			continue
		}
		if ok, _ := image.Verify(certificate); ok {
			return true
		}
	}
	return false
}

// signers returns the certificates in a program's signatures, unchecked. One that cannot be read has none.
func signers(program io.ReaderAt) (image *authenticode.PECOFFBinary, certificates []*x509.Certificate) {
	image, err := authenticode.Parse(program)
	if err != nil {
		return nil, nil
	}
	signatures, _ := image.Signatures()
	for _, signed := range signatures {
		if parsed, err := authenticode.ParseAuthenticode(signed.Certificate); err == nil {
			certificates = append(certificates, parsed.Pkcs.Certs...)
		}
	}
	return image, certificates
}
