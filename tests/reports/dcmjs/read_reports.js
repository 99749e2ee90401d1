// Read SR files with dcmjs, and follow the attributes that OHIF needs to display each group.
// Prints one JSON object for each path. Throws a TypeError where OHIF's viewport would.
import { readFileSync } from "node:fs";
import dcmjs from "dcmjs";

const { DicomMessage, DicomMetaDictionary } = dcmjs.data;

function listChildren(container, codeValue) {
  return Array.from(container.ContentSequence).filter(
    (item) => item.ConceptNameCodeSequence.CodeValue === codeValue,
  );
}

function readGroup(group) {
  const items = Array.from(group.ContentSequence);
  const region = items.find((item) => item.ValueType === "SCOORD");
  const image = region.ContentSequence.ReferencedSOPSequence;
  const numbers = items.filter((item) => item.ValueType === "NUM");
  return {
    trackingUid: listChildren(group, "112040")[0].UID,
    graphicData: Array.from(region.GraphicData),
    instanceUid: image.ReferencedSOPInstanceUID,
    frameNumber: Number(image.ReferencedFrameNumber ?? 1),
    values: Object.fromEntries(
      numbers.map(({ ConceptNameCodeSequence: name, MeasuredValueSequence: value }) => [
        name.CodeValue,
        `${value.NumericValue} ${value.MeasurementUnitsCodeSequence.CodeValue}`,
      ]),
    ),
  };
}

function listNames(container) {
  return Array.from(container.ContentSequence).flatMap((item) => [
    item.ConceptNameCodeSequence.CodeMeaning,
    ...(item.ValueType === "CONTAINER" ? listNames(item) : []),
  ]);
}

function readReport(path) {
  const { dict } = DicomMessage.readFile(Uint8Array.from(readFileSync(path)).buffer);
  const report = DicomMetaDictionary.naturalizeDataset(dict);
  if (report.ConceptNameCodeSequence.CodeValue !== "126000") {
    return { viewport: "text", names: listNames(report) };
  }
  const [measurements] = listChildren(report, "126010");
  return { viewport: "measurements", groups: listChildren(measurements, "125007").map(readGroup) };
}

console.log(JSON.stringify(process.argv.slice(2).map(readReport)));
